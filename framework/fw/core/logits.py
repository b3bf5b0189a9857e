"""A batch's logits, for an objective that needs more of them than the targets' own."""

from collections.abc import Callable

import torch


class TargetLogits:
    """What `Model.target_logits` gives. It stands for [scored, vocabulary], in at least fp32."""

    def __init__(self, logits: torch.Tensor) -> None:
        self._logits = logits

    def __getitem__(self, rows: slice) -> torch.Tensor:
        return at_least_fp32(self._logits[rows])

    def map(
        self, function: Callable[..., torch.Tensor], *others: "torch.Tensor | TargetLogits"
    ) -> torch.Tensor:
        """`function(logits, *others)`, which must treat each row alone: [scored, ...].

        It may be called on a few rows at a time, and again in the backward pass. `others`, such as
        the targets or a teacher's logits, are cut to the same rows and get no gradient.
        """
        return call_on_rows(function, others, self[:], slice(None))


def at_least_fp32(logits: torch.Tensor) -> torch.Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def token_losses(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.cross_entropy(at_least_fp32(logits), targets, reduction="none")


def call_on_rows(
    function: Callable[..., torch.Tensor],
    others: "tuple[torch.Tensor | TargetLogits, ...]",
    logits: torch.Tensor,
    rows: slice,
) -> torch.Tensor:
    with torch.no_grad():
        constants = [other[rows].detach() for other in others]
    return function(logits, *constants)
