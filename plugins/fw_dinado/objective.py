"""DiNADO's loss: a class term for the oracle's label, and a consistency term for every token."""

import math
from collections.abc import Mapping
from typing import Any, Literal

import attrs
import torch

from fw import Batch, Example, Lazy, Model, UserError, register
from fw.config import NonNegative
from fw_dinado.bias import biases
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


def prefix_classes(success: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """The class term of each position, given its own sequence's label."""
    chosen = success[:, 0]
    return -torch.where(labels, chosen, log_complement(chosen))


@register("objective", "dinado")
@attrs.frozen
class DiNADO:
    """class + consistency_weight * consistency, summed over a sequence and averaged over them.

    The class term is on the `end` of a sequence, or on all its `prefixes`. That learns sooner, but
    is right only on plain samples of the base model.
    """

    consistency_weight: NonNegative = 1.0
    """The weight of the term that ties each prefix's chance of success to the next one's."""
    class_on: Literal["end", "prefixes"] = "end"
    """Whether a text's label is put on its end alone, or on every prefix."""

    @staticmethod
    def check_experiment(
        own: Lazy[Any], stage: Mapping[str, Any], experiment: Mapping[str, Any]
    ) -> None:
        if own.config.get("class_on") != "prefixes":
            return
        if bias := next(biases(stage, experiment, own.search.find_folder_or_name), None):
            raise UserError(
                f"'prefixes' learns the right answer only from plain samples, but {bias}, "
                "or use class_on: 'end'.",
                ".class_on",
            )

    def weight(self, example: Example) -> float:
        return example.weight

    def __call__(self, model: Model, batch: Batch) -> dict[str, torch.Tensor]:
        if not isinstance(model, Steered):
            raise UserError("it needs a steered model. Put a steer stage first.", ".objective")
        if any("label" not in each.extra for each in batch.examples):
            raise UserError("the examples have no labels. Name a label stage's id.", ".data")
        labels = batch.column("label", torch.bool)
        last = batch.tensor([len(each.target) for each in batch.examples]).cumsum(0) - 1
        success = model(batch, success=True)
        classes, divergences = sequence_losses(success, last, labels)
        if self.class_on == "prefixes":
            by_token = [each.extra["label"] for each in batch.examples for _ in each.target]
            classes = batch.per_example(prefix_classes(success, batch.tensor(by_token, torch.bool)))
        weights = batch.tensor([each.weight for each in batch.examples], classes.dtype)
        total = sum(map(self.weight, batch.examples)) or 1
        classification = (weights * classes).sum() / total
        consistency = (weights * batch.per_example(divergences)).sum() / total
        return {
            "loss": classification + self.consistency_weight * consistency,
            "class_loss": classification,
            "consistency_loss": consistency,
        }
