"""DiNADO's loss, with the class term on end-of-text and a consistency term for every token."""

import math

import attrs
import torch

from fw import Batch, Example, Model, UserError, register
from fw.config import NonNegative
from fw_dinado.model import Steered

_HIGHEST = -1e-6


def log_complement(log_probability: torch.Tensor) -> torch.Tensor:
    """log(1 - e^z). Each form is exact on its own side of ln 1/2."""
    z, half = log_probability.clamp(max=_HIGHEST), -math.log(2)
    # Each branch is given only values that are safe for it, or its gradient could be NaN.
    return torch.where(z > half, (-z.expm1()).log(), (-z.clamp(max=half).exp()).log1p())


def sequence_losses(
    success: torch.Tensor, last: torch.Tensor, labels: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The class term of each sequence, and the consistency term of each position.

    `success` is log R(u y) and log E_p R(u v) at each position, and `last` indexes each sequence's
    end-of-text, whose consistency term is zero.
    """
    chosen, expected = success.unbind(1)
    final = chosen[last]
    classes = -torch.where(labels, final, log_complement(final))
    a, b = chosen, expected.roll(-1)  # the next position's prefix is u y
    divergence = b.exp() * (b - a) - b.expm1() * (log_complement(b) - log_complement(a))
    return classes, divergence.index_fill(0, last, 0)


@register("objective", "dinado")
@attrs.frozen
class DiNADO:
    """class + consistency_weight * consistency, summed over a sequence and averaged over them."""

    consistency_weight: NonNegative = 1.0

    def weight(self, example: Example) -> float:
        return example.weight

    def __call__(self, model: Model, batch: Batch) -> dict[str, torch.Tensor]:
        if not isinstance(model, Steered):
            raise UserError("it needs a steered model. Put a steer stage first.", ".objective")
        if any("label" not in each.extra for each in batch.examples):
            raise UserError("the examples have no labels. Name a label stage's id.", ".data")
        labels = batch.column("label", torch.bool)
        last = batch.tensor([len(each.target) for each in batch.examples]).cumsum(0) - 1
        classes, divergences = sequence_losses(model(batch, success=True), last, labels)
        weights = batch.tensor([each.weight for each in batch.examples], classes.dtype)
        total = sum(map(self.weight, batch.examples)) or 1
        classification = (weights * classes).sum() / total
        consistency = (weights * batch.per_example(divergences)).sum() / total
        return {
            "loss": classification + self.consistency_weight * consistency,
            "class_loss": classification,
            "consistency_loss": consistency,
        }
