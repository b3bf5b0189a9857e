"""Direct preference optimisation (Rafailov et al., 2023), with IPO and SimPO."""

from collections.abc import Mapping
from typing import Literal

import attrs
import torch
from torch.nn.functional import logsigmoid

from fw import Batch, Example, Lazy, Model, Training, UserError, register
from fw.config import NonNegative, Positive, located
from fw_posttrain.frozen import check_lengths
from fw_posttrain.pairs import both_sides, pair_values


@register("objective", "dpo")
@attrs.define(kw_only=True)
class DPO:
    """Raises the chosen answer's reward, beta * log(policy / reference), above the rejected one's.

    `reference` defaults to the model as this stage got it. `ipo` (Azar et al., 2024) and `simpo`
    (Meng et al., 2024) use means over an answer's tokens. SimPO has no reference, and wants a
    margin of `gamma`. `dropout` leaves the model's dropout on.
    """

    beta: Positive = 0.1
    """The scale of the rewards. A higher one keeps the model nearer to its reference."""
    reference: Lazy[Model] | None = None
    """The model that rewards are relative to. By default it is the model as the stage got it."""
    loss: Literal["sigmoid", "ipo", "simpo"] = "sigmoid"
    """The form of the loss: DPO's own, IPO's or SimPO's."""
    gamma: NonNegative = 0.0
    """The margin that SimPO asks for."""
    dropout: bool = False
    """Whether dropout stays on, although it adds noise to every log-ratio."""
    _frozen: Model | None = attrs.field(default=None, init=False)

    is_separable = True

    def __attrs_post_init__(self) -> None:
        if self.loss == "simpo" and self.reference:
            raise UserError("SimPO has no reference. Remove it.", ".reference")
        if self.loss != "simpo" and self.gamma:
            raise UserError("it is the margin of loss: 'simpo'. Remove it.", ".gamma")

    def setup(self, training: Training) -> None:
        if not self.dropout:
            training.turn_off_dropout()
        if self.loss != "simpo":
            with located(".reference"):
                self._frozen = training.frozen(self.reference, comparable=True)

    def __call__(self, model: Model, batch: Batch) -> Mapping[str, torch.Tensor]:
        answers = both_sides(batch)
        if not all(each.target for each in answers.examples):
            raise UserError("dpo trains a language model. For a classifier, use 'pairwise'.")
        reference: torch.Tensor | float = 0.0
        if self._frozen is not None:
            check_lengths(self._frozen, answers, "reference")
            with torch.no_grad():
                reference = self._frozen.target_log_probs(answers)
        log_ratios = answers.per_example(model.target_log_probs(answers) - reference)
        if self.loss != "sigmoid":
            log_ratios = log_ratios / answers.tensor([each.scored for each in answers.examples])
        chosen, rejected = (self.beta * log_ratios).chunk(2)
        return pair_values(batch, self.losses(chosen - rejected), chosen, rejected)

    def losses(self, margins: torch.Tensor) -> torch.Tensor:
        """For each pair, from its chosen answer's reward less its rejected one's."""
        if self.loss == "ipo":
            return ((margins - 0.5) / self.beta).square()
        return -logsigmoid(margins - self.gamma)

    def weight(self, example: Example) -> float:
        return example.weight
