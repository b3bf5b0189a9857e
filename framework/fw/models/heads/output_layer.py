"""Running a network's output layer on the scored positions alone, or not at all."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from fw.config import UserError
from fw.core import Batch
from fw.models.layouts.layout import Inputs, Layout


def of(network: Any) -> torch.nn.Module:
    """A stand-in that never runs, if the network names none."""
    return network.get_output_embeddings() or torch.nn.Identity()


def logits_at(network: Any, inputs: Inputs, positions: torch.Tensor) -> torch.Tensor:
    """The other flat positions are dropped just before the output layer, if it has one."""
    dropped = False

    def drop_others(_layer: torch.nn.Module, arguments: tuple[torch.Tensor]) -> torch.Tensor:
        nonlocal dropped
        dropped = True
        return arguments[0].flatten(0, -2).index_select(0, positions)[None]

    with of(network).register_forward_pre_hook(drop_others):
        logits: torch.Tensor = network(**inputs).logits.flatten(0, -2)
    return logits if dropped else logits.index_select(0, positions)


def logits_at_positions(layout: Layout, batch: Batch) -> torch.Tensor:
    """At each example's `positions`: [scored, outputs]."""
    inputs, paths = layout.for_prompts(batch)
    pairs = zip(paths, batch.examples, strict=True)
    chosen = batch.tensor([path[at] for path, each in pairs for at in each.positions])
    return logits_at(layout.network, inputs, chosen)


@contextmanager
def skipping(network: Any) -> Iterator[list[torch.Tensor]]:
    """Collects what the output layer would read. The network's logits are then empty."""
    found: list[torch.Tensor] = []

    def take(_layer: torch.nn.Module, arguments: tuple[torch.Tensor]) -> torch.Tensor:
        found.append(arguments[0])
        return arguments[0][:0]

    with of(network).register_forward_pre_hook(take):
        yield found
    if not found:
        raise UserError(f"{network.config.model_type} has no separate output layer.")
