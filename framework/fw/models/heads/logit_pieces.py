"""Values for each scored token, such as its log-probability, from a few logits at a time."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import attrs
import torch

from fw.base import allocator
from fw.core.logits import TargetLogits, at_least_fp32, call_on_rows
from fw.core.runtime.devices import autocast_type, set_autocast

WHOLE_ELEMENTS = 2**26
"""Up to this many logits are made at once, which saves making them again for the gradient."""
PIECE_ELEMENTS = 2**24

Predict = Callable[[torch.Tensor], torch.Tensor]
Reduce = Callable[[torch.Tensor, slice], torch.Tensor]
"""From the logits of those rows to their values."""


def piece_rows(vocabulary: int, width: int) -> int:
    """Each piece reads the whole output layer, so that of a wide model must have many rows."""
    return max(1, PIECE_ELEMENTS // vocabulary, width // 8)


class _Output(torch.nn.Module):
    def __init__(self, layers: Sequence[torch.nn.Module], predict: Predict, reduce: Reduce) -> None:
        super().__init__()
        self.layers, self.predict, self.reduce = torch.nn.ModuleList(layers), predict, reduce

    def forward(self, states: torch.Tensor, rows: slice) -> torch.Tensor:
        return self.reduce(at_least_fp32(self.predict(states)), rows)


@attrs.frozen
class _Pieces:
    output: _Output
    names: list[str]
    total: int
    rows: int
    half: torch.dtype | None

    def slices(self) -> Iterator[slice]:
        return (slice(at, at + self.rows) for at in range(0, self.total, self.rows))

    def __call__(
        self, rows: slice, states: torch.Tensor, weights: Sequence[torch.Tensor]
    ) -> torch.Tensor:
        """With the very weights of the forward pass, which a meta-learner may have swapped in."""
        swapped = dict(zip(self.names, weights, strict=True))
        with torch.enable_grad(), set_autocast(states.device, self.half):
            result: torch.Tensor = torch.func.functional_call(self.output, swapped, (states, rows))
        return result


class _InPieces(torch.autograd.Function):
    twice_differentiable = True

    @staticmethod
    def forward(ctx: Any, pieces: _Pieces, states: Any, *weights: Any) -> torch.Tensor:
        ctx.pieces = pieces
        ctx.save_for_backward(states, *weights)
        constants = [weight.detach() for weight in weights]
        return torch.cat(
            [pieces(rows, states[rows].detach(), constants) for rows in pieces.slices()]
        )

    @staticmethod
    @allocator.giving_back()
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        second_order = torch.is_grad_enabled()
        states, *saved = ctx.saved_tensors
        for_states, totals = [], dict[int, torch.Tensor]()
        for rows in ctx.pieces.slices():
            inputs = [_own_node(each, second_order) for each in (states[rows], *saved)]
            inputs[0].requires_grad_()
            wanted = [0, *(n for n in range(1, len(inputs)) if ctx.needs_input_grad[n + 1])]
            for_rows, *for_weights = torch.autograd.grad(
                ctx.pieces(rows, inputs[0], inputs[1:]),
                [inputs[number] for number in wanted],
                upstream[rows],
                create_graph=second_order,
                allow_unused=True,
            )
            for_states.append(for_rows)
            for number, gradient in zip(wanted[1:], for_weights, strict=True):
                if gradient is not None:
                    totals[number] = totals[number] + gradient if number in totals else gradient
        return None, torch.cat(for_states), *map(totals.get, range(1, len(saved) + 1))


def _own_node(tensor: torch.Tensor, keep_graph: bool) -> torch.Tensor:
    """So that a tied weight's gradient is not also taken through the states."""
    if keep_graph:
        return tensor.view_as(tensor)
    return tensor.detach().requires_grad_(tensor.requires_grad)


class LogitsInPieces(TargetLogits):
    def __init__(
        self, layers: Sequence[torch.nn.Module], predict: Predict, states: torch.Tensor, rows: int
    ) -> None:
        """`layers` hold all the weights that `predict` uses."""
        self._layers, self._predict, self._states, self._rows = layers, predict, states, rows

    def __getitem__(self, rows: slice) -> torch.Tensor:
        return at_least_fp32(self._predict(self._states[rows]))

    @allocator.giving_back()
    def map(
        self, function: Callable[..., torch.Tensor], *others: torch.Tensor | TargetLogits
    ) -> torch.Tensor:
        states = self._states
        output = _Output(self._layers, self._predict, partial(call_on_rows, function, others))
        weights = dict(output.named_parameters())
        half = autocast_type(states.device)
        pieces = _Pieces(output, list(weights), len(states), self._rows, half)
        if not torch.is_grad_enabled():
            return torch.cat([output(states[rows], rows) for rows in pieces.slices()])
        result: torch.Tensor = _InPieces.apply(pieces, states, *weights.values())
        return result
