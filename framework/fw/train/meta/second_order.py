"""What a second derivative needs, and guards against what would make it wrong without a sign."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.nn.attention import SDPBackend, sdpa_kernel

from fw.config import UserError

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


def refuse_detached_gradients(loss: torch.Tensor) -> None:
    """A hand-written backward pass may return its gradient as a constant, without an error."""
    waiting: list[Any] = [loss.grad_fn]
    seen = {None, loss.grad_fn}
    while waiting and (node := waiting.pop()):
        if isinstance(node, BackwardCFunction):
            node.register_hook(partial(_check_gradients, type(node).__name__))
        earlier = {each for each, _ in node.next_functions} - seen
        seen |= earlier
        waiting += earlier


def _check_gradients(name: str, gradients: Sequence[torch.Tensor | None], _: Any) -> None:
    # The chunked loss is named as well: scaled by something learned, its gradient looks attached.
    detached = any(each is not None and not each.requires_grad for each in gradients)
    if detached or "cross_entropy_batch_chunked" in name:
        raise UserError(
            f"the loss passes through {name}, which has no second derivative, so the meta-gradient "
            "would be wrong. Use plain operations, such as batch.token_losses in place of a "
            f"chunked cross-entropy, {_OR_FIRST_ORDER}"
        )


@contextmanager
def no_recomputation() -> Iterator[None]:
    """For the last backward pass, by which time the model has its original weights back."""

    def refuse(module: torch.nn.Module, _: Any) -> None:
        raise UserError(
            f"the model recomputes its {type(module).__name__} in the backward pass, which makes "
            f"a second derivative wrong. Turn its activation checkpointing off, {_OR_FIRST_ORDER}"
        )

    with torch.nn.modules.module.register_module_forward_pre_hook(refuse):
        yield
