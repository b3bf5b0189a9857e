"""The built-in objectives."""

from typing import Literal

import attrs
import torch

from fw.config import register
from fw.core import Batch, Example, Model


@register("objective", "likelihood")
@attrs.frozen
class Likelihood:
    """Negative log-likelihood of the targets, in nats.

    `per: 'token'` averages over all scored tokens, `'example'` averages each example's own mean,
    and `'sequence'` averages each example's sum. Each turn counts as an example.
    An auxiliary loss that the model's config asks for is added, and logged as `aux_loss`.
    """

    per: Literal["token", "example", "sequence"] = "token"

    def __call__(self, model: Model, batch: Batch) -> dict[str, torch.Tensor]:
        with model.auxiliary_losses() as auxiliary:
            losses = -model.target_log_probs(batch)
        if self.per == "example":
            turns = [scored for example in batch.examples for _, scored in example.parts()]
            losses = losses / batch.tensor([len(turn) for turn in turns for _ in turn])
        loss = losses.sum() / sum(map(self.weight, batch.examples))
        if not auxiliary:
            return {"loss": loss}
        added = torch.stack(auxiliary).sum()
        return {"loss": loss + added, "aux_loss": added}

    def weight(self, example: Example) -> float:
        return len(example.target) if self.per == "token" else 1 + len(example.between)
