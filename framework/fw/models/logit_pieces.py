"""The log-probabilities of targets, made from a few rows of logits at a time."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import torch

from fw.base import allocator
from fw.core.runtime import cpu_kernels
from fw.core.runtime.devices import autocast_type, set_autocast

WHOLE_ELEMENTS = 2**26
"""Up to this many logits are made at once, which saves making them again for the gradient."""
PIECE_ELEMENTS = 2**24

Predict = Callable[[torch.Tensor], torch.Tensor]


def piece_rows(vocabulary: int, width: int) -> int:
    """Each piece reads the whole output layer, so that of a wide model must have many rows."""
    return max(1, PIECE_ELEMENTS // vocabulary, width // 8)


class _Output(torch.nn.Module):
    def __init__(self, layers: Sequence[torch.nn.Module], predict: Predict) -> None:
        super().__init__()
        self.layers, self.predict = torch.nn.ModuleList(layers), predict

    def forward(self, states: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        logits = self.predict(states)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return -cpu_kernels.token_losses(logits, targets)


@attrs.frozen
class _Pieces:
    output: _Output
    names: list[str]
    targets: torch.Tensor
    rows: int
    half: torch.dtype | None

    def slices(self) -> Iterator[slice]:
        return (slice(at, at + self.rows) for at in range(0, len(self.targets), self.rows))

    def __call__(
        self, rows: slice, states: torch.Tensor, weights: Sequence[torch.Tensor]
    ) -> torch.Tensor:
        """With the very weights of the forward pass, which a meta-learner may have swapped in."""
        swapped = dict(zip(self.names, weights, strict=True))
        with torch.enable_grad(), set_autocast(states.device, self.half):
            result: torch.Tensor = torch.func.functional_call(
                self.output, swapped, (states, self.targets[rows])
            )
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


@allocator.giving_back()
def target_log_probs(
    layers: Sequence[torch.nn.Module],
    predict: Predict,
    states: torch.Tensor,
    targets: torch.Tensor,
    rows: int,
) -> torch.Tensor:
    """`layers` hold all the weights that `predict` uses."""
    output = _Output(layers, predict)
    if not torch.is_grad_enabled():
        return torch.cat(list(map(output, states.split(rows), targets.split(rows))))
    weights = dict(output.named_parameters())
    pieces = _Pieces(output, list(weights), targets, rows, autocast_type(states.device))
    result: torch.Tensor = _InPieces.apply(pieces, states, *weights.values())
    return result
