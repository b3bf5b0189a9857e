"""Trading time for memory, block by block: activation checkpointing and `torch.compile`."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from fw.core import Model


class _TrainingForward:
    """A block's `forward`. Evaluation and decoding run the block as it is."""

    def __init__(
        self, model: Model, block: torch.nn.Module, recompute: bool, compile: bool
    ) -> None:
        self._model, self._plain = model, block.forward
        self._training = torch.compile(block.forward, dynamic=True) if compile else block.forward
        if recompute:
            self._training = partial(_recomputed, model, self._training)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        is_training = self._model.training and torch.is_grad_enabled()
        return (self._training if is_training else self._plain)(*arguments, **keywords)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A copy of the model, such as a reference, gets plain blocks of its own."""
        return copy.deepcopy(self._plain, memo)


def wrap_blocks(model: Model, recompute: bool, compile: bool) -> None:
    if recompute or compile:
        for block in model.blocks():
            block.forward = _TrainingForward(model, block, recompute, compile)


def unwrap_blocks(model: Model) -> dict[torch.nn.Module, Any]:
    """Returns the wrappers that it has taken off."""
    wrapped = [block for block in model.blocks() if isinstance(block.forward, _TrainingForward)]
    return {block: vars(block).pop("forward") for block in wrapped}


@contextmanager
def plain_blocks(model: Model) -> Iterator[None]:
    wrappers = unwrap_blocks(model)
    try:
        yield
    finally:
        for block, wrapper in wrappers.items():
            block.forward = wrapper


def _recomputed(
    model: Model, forward: Callable[..., Any], /, *arguments: Any, **keywords: Any
) -> Any:
    return checkpoint(
        partial(forward, **keywords),
        *arguments,
        use_reentrant=False,
        context_fn=lambda: (nullcontext(), model.recompute_context()),
    )
