"""What a second derivative needs, and guards against what would make it wrong without a sign."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.nn.attention import SDPBackend, sdpa_kernel

from fw.config import UserError
from fw.core.runtime import torch_internals
from fw.models.base import HuggingFaceModel

_OR_FIRST_ORDER = "or set first_order: true."


@contextmanager
def kernels() -> Iterator[None]:
    """Fused attention and cuDNN's recurrent layers have no second derivative."""
    cudnn_was_enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.cudnn.enabled = cudnn_was_enabled


def check_model(model: torch.nn.Module) -> None:
    if any(isinstance(part, HuggingFaceModel) and part.hub_kernels for part in model.modules()):
        raise UserError(
            f"kernels from a hub have no second derivative. Remove hub_kernels, {_OR_FIRST_ORDER}"
        )


def check_graph(
    loss: torch.Tensor, trusted: Sequence[str], starts: Iterable[torch.Tensor] = ()
) -> None:
    """`trusted` names the `autograd.Function`s whose backward pass can be differentiated.

    What `starts` were computed from is differentiated only once, and so is not checked.
    """
    waiting: list[Any] = [loss.grad_fn]
    seen = {None, loss.grad_fn, *(each.grad_fn for each in starts)}
    while waiting and (node := waiting.pop()):
        if isinstance(node, BackwardCFunction):
            if not _is_declared_safe(torch_internals.function_class(node)):
                _check_function(type(node).__name__.removesuffix("Backward"), trusted)
        elif torch_internals.is_recomputed(node):
            raise UserError(
                "the model recomputes a part of itself in the backward pass, which would make the "
                f"meta-gradient wrong. Turn its activation checkpointing off, {_OR_FIRST_ORDER}"
            )
        earlier = {each for each, _ in node.next_functions} - seen
        seen |= earlier
        waiting += earlier


def _check_function(name: str, trusted: Sequence[str]) -> None:
    if "cross_entropy_batch_chunked" in name:
        raise UserError(
            "a chunked cross-entropy has no second derivative, so the meta-gradient would be "
            f"wrong. Use batch.token_losses, {_OR_FIRST_ORDER}"
        )
    # Such a backward pass may use constants from its forward pass, and nothing would show it.
    if name not in trusted:
        raise UserError(
            f"the loss passes through {name}, whose backward pass is written by hand and may have "
            "no second derivative. If it passes torch.autograd.gradgradcheck, give maml "
            f"trusted_functions: ['{name}']. Otherwise use plain operations, {_OR_FIRST_ORDER}"
        )


def _is_declared_safe(function: object) -> bool:
    """An `autograd.Function` may say that its backward pass can be differentiated."""
    return getattr(function, "twice_differentiable", False)
