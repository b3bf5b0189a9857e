"""Quicker layers for a `transformers` network. They keep its weights, and its mathematics."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers.activations import NewGELUActivation

from fw.core.runs.weights import HALF_TYPES
from fw.core.runtime import cpu_kernels
from fw.models.backbone.casting import CastingConv1D, CastingLinear, is_mixed


class _Linear(CastingLinear):
    is_tied = False

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if is_mixed(input, self.weight):
            return super().forward(input)
        if self.is_tied and self.bias is None:
            return cpu_kernels.tied_output(input, self.weight)
        return cpu_kernels.linear(input, self.weight.T, self.bias)


class _Conv1D(CastingConv1D):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if is_mixed(x, self.weight):
            return super().forward(x)
        return cpu_kernels.linear(x, self.weight, self.bias)


class _Dropout(torch.nn.Dropout):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return cpu_kernels.dropout(input, self.p) if self.training else input


class _Lookup(torch.autograd.Function):
    twice_differentiable = True

    @staticmethod
    def forward(ctx: Any, weight: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        ctx.ids, ctx.shape = ids.flatten(), weight.shape
        return torch.nn.functional.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor, None]:
        rows = upstream.flatten(0, -2)
        if torch.is_grad_enabled():  # a sparse tensor has no second derivative
            return rows.new_zeros(ctx.shape).index_add_(0, ctx.ids, rows), None
        sparse = torch.sparse_coo_tensor(ctx.ids[None], rows, ctx.shape, check_invariants=False)
        return sparse.coalesce(), None


class _Embedding(torch.nn.Embedding):
    joins_head = False

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        is_plain = input.is_cpu and self.weight.dtype not in HALF_TYPES
        if self.joins_head and is_plain and self.weight.requires_grad:
            rows: torch.Tensor = _Lookup.apply(self.weight, input)
            return rows
        return super().forward(input)


_FASTER = {CastingLinear: _Linear, CastingConv1D: _Conv1D, torch.nn.Dropout: _Dropout}


def speed_up(network: Any) -> None:
    for parent in network.modules():
        for name, child in parent.named_children():
            # Eight operations, where torch needs one. BLOOM's also has no second derivative.
            if isinstance(child, NewGELUActivation) or type(child).__name__ == "BloomGelu":
                setattr(parent, name, torch.nn.GELU(approximate="tanh"))
            elif type(child) in _FASTER:
                child.__class__ = _FASTER[type(child)]
    embedding, head = network.get_input_embeddings(), network.get_output_embeddings()
    plain = type(embedding) is torch.nn.Embedding and embedding.padding_idx is None
    if plain and type(head) is _Linear and head.weight is embedding.weight:
        embedding.__class__ = _Embedding
        head.is_tied = True


def untie(embedding: torch.nn.Module) -> None:
    """Its gradient may be sparse only while an output layer shares its weight."""
    if isinstance(embedding, _Embedding):
        embedding.__class__ = torch.nn.Embedding  # type: ignore[assignment]


@contextmanager
def ending_in_head(network: Any) -> Iterator[None]:
    """A tied output layer gives the embedding a dense gradient, so the lookup's can be sparse.

    Autograd then adds its few rows in place, and fills no second matrix with zeros.
    """
    embedding = network.get_input_embeddings()
    embedding.joins_head = True
    try:
        yield
    finally:
        embedding.joins_head = False
