"""Training a reward model on preferences (Bradley and Terry, 1952)."""

from collections.abc import Mapping

import attrs
import torch
from torch.nn.functional import logsigmoid

from fw import Batch, Example, Model, UserError, register
from fw.config import NonNegative
from fw_posttrain.pairs import both_sides, pair_values


@register("objective", "pairwise")
@attrs.frozen
class Pairwise:
    """Raises a classifier's one output for the chosen answer above that for the rejected one.

    `centering` weighs the square of the two outputs' sum, which keeps rewards near zero.
    """

    centering: NonNegative = 0.0
    """The weight of the square of a pair's summed rewards, which keeps rewards near zero."""

    is_separable = True

    def __call__(self, model: Model, batch: Batch) -> Mapping[str, torch.Tensor]:
        answers = both_sides(batch)
        rewards = model(answers)
        if rewards.shape != (len(answers), 1):
            raise UserError(
                "pairwise needs one number for each answer. Use the model "
                "{ name: 'classifier', regression: true }, or for a language model 'dpo'."
            )
        chosen, rejected = rewards[:, 0].float().chunk(2)
        losses = -logsigmoid(chosen - rejected) + self.centering * (chosen + rejected).square()
        return pair_values(batch, losses, chosen, rejected)

    def weight(self, example: Example) -> float:
        return example.weight
