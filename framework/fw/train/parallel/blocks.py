"""Trading time for memory, block by block: activation checkpointing and `torch.compile`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from fw.core import Model


@contextmanager
def wrapped_blocks(model: Model, recompute: bool, compile: bool) -> Iterator[None]:
    """For training passes only: evaluation and decoding run the blocks as they are."""
    blocks = model.blocks() if recompute or compile else []
    for block in blocks:
        training = torch.compile(block.forward, dynamic=True) if compile else block.forward
        if recompute:
            training = partial(_recomputed, model, training)
        block.forward = partial(_choose, model, training, block.forward)
    try:
        yield
    finally:
        for block in blocks:
            del block.forward


@contextmanager
def plain_blocks(model: Model) -> Iterator[None]:
    wrapped = {block: vars(block).pop("forward", None) for block in model.blocks()}
    try:
        yield
    finally:
        for block, forward in wrapped.items():
            if forward is not None:
                block.forward = forward


def _choose(model: Model, training: Any, plain: Any, /, *arguments: Any, **keywords: Any) -> Any:
    forward = training if model.training and torch.is_grad_enabled() else plain
    return forward(*arguments, **keywords)


def _recomputed(
    model: Model, forward: Callable[..., Any], /, *arguments: Any, **keywords: Any
) -> Any:
    return checkpoint(
        partial(forward, **keywords),
        *arguments,
        use_reentrant=False,
        context_fn=lambda: (nullcontext(), model.recompute_context()),
    )
