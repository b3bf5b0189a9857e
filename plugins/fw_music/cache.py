"""One layer's cached keys and values, through which the projection weights still learn.

A memory is detached, but its keys and values depend on the weights that project it. Projecting it
again at each token would keep that gradient, at the cost of the whole memory each time. Here each
token is projected once. The backward pass of a step only notes its two factors of the gradient, and
after the last of them, one product gives the gradient of every key and one that of every value.
"""

from collections.abc import Sequence
from typing import Any

import torch

from fw_music.layers import Layer

KEYS, VALUES = 0, 1
_Factors = tuple[slice, torch.Tensor, torch.Tensor]
"""A step's window, a weight for each token in it, and the vector that they multiply."""


class Cache:
    def __init__(self, layer: Layer, memory: torch.Tensor, keep: int) -> None:
        self.layer, self.keep = layer, keep
        self.end = memory.shape[1]
        self._inputs = memory[:, None]
        with torch.no_grad():
            self._stored = list(layer.remembered(memory))
        self._record: _Record | None = None
        self._handle = memory.new_zeros(())

    @property
    def window(self) -> slice:
        return slice(max(0, self.end - self.keep), self.end)

    def scores(self, queries: torch.Tensor) -> torch.Tensor:
        """[rows, heads, 1, size] times the window's keys: [rows, heads, 1, tokens]."""
        return self._product(queries, KEYS)

    def mixed(self, weights: torch.Tensor) -> torch.Tensor:
        """[rows, heads, 1, tokens] times the window's values: [rows, heads, 1, size]."""
        return self._product(weights, VALUES)

    @torch.no_grad()
    def append(self, inputs: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> None:
        if self.end == self._inputs.shape[2]:
            self._grow(keys.dtype)
        news = inputs[:, None], keys, values
        for buffer, new in zip([self._inputs, *self._stored], news, strict=True):
            buffer[:, :, self.end : self.end + 1] = new
        self.end += 1
        if self._record:
            self._record.inputs = self._inputs[:, 0, : self.end]

    def reorder(self, rows: torch.Tensor) -> None:
        self._inputs, self._stored = self._inputs[rows], [each[rows] for each in self._stored]

    def detach(self) -> None:
        self._record, self._handle = None, self._handle.detach()

    def _grow(self, dtype: torch.dtype) -> None:
        # A pending backward pass counts its windows from the present start.
        first = 0 if self._record else self.window.start
        room = (0, 0, 0, max(64, self.end - first))
        self._inputs = torch.nn.functional.pad(self._inputs[:, :, first:], room)
        self._stored = [
            torch.nn.functional.pad(each[:, :, first:].to(dtype), room) for each in self._stored
        ]
        self.end -= first

    def _product(self, left: torch.Tensor, which: int) -> torch.Tensor:
        stored = self._stored[which][:, :, self.window]
        if not torch.is_grad_enabled():
            return left.to(stored.dtype) @ (stored.mT if which == KEYS else stored)
        if self._record is None:
            self._record = _Record(self.layer, self._inputs[:, 0, : self.end])
            self._handle = _Collect.apply(self._record, *self._record.parameters)
        notes = self._record.factors[which] if self._handle.requires_grad else None
        return _Product.apply(
            left.to(stored.dtype), self._handle, stored, which, self.window, notes
        )


class _Record:
    """What the backward pass needs. It refers to no graph, so no cycle keeps either alive."""

    def __init__(self, layer: Layer, inputs: torch.Tensor) -> None:
        self.layer, self.inputs = layer, inputs
        self.parameters = [each for each in layer.memory_parameters() if each.requires_grad]
        self.factors: tuple[list[_Factors], list[_Factors]] = ([], [])

    def gradients(self) -> Sequence[torch.Tensor]:
        upstream = [self._summed(factors) for factors in self.factors]
        with torch.enable_grad():
            projected = self.layer.remembered(self.inputs.clone())
        return torch.autograd.grad(projected, self.parameters, upstream)

    def _summed(self, factors: list[_Factors]) -> torch.Tensor:
        vectors = torch.cat([vector for _, _, vector in factors], 2).to(self.inputs.dtype)
        weights = vectors.new_zeros(*vectors.shape[:3], self.inputs.shape[1])
        for step, (window, own, _) in enumerate(factors):
            weights[:, :, step : step + 1, window] = own
        factors.clear()
        return weights.mT @ vectors


class _Collect(torch.autograd.Function):
    """Every product depends on its result, so its backward pass runs after all of theirs."""

    @staticmethod
    def forward(context: Any, record: _Record, *parameters: torch.Tensor) -> torch.Tensor:
        context.record = record
        return record.inputs.new_zeros(())

    @staticmethod
    def backward(context: Any, _: torch.Tensor) -> Any:
        return None, *context.record.gradients()


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        left: torch.Tensor,
        handle: torch.Tensor,
        stored: torch.Tensor,
        which: int,
        window: slice,
        notes: list[_Factors] | None,
    ) -> torch.Tensor:
        context.save_for_backward(left, handle)
        # Not saved as a tensor: later tokens write to its buffer, though never to this part.
        context.rest = stored, which, window, notes
        return left @ (stored.mT if which == KEYS else stored)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        (left, handle), (stored, which, window, notes) = context.saved_tensors, context.rest
        if notes is not None:
            notes.append((window, gradient, left) if which == KEYS else (window, left, gradient))
        own = gradient @ (stored if which == KEYS else stored.mT).to(gradient.dtype)
        return own, torch.zeros_like(handle), None, None, None, None
