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
    """

    per: Literal["token", "example", "sequence"] = "token"

    def __call__(self, model: Model, batch: Batch) -> dict[str, torch.Tensor]:
        losses = -model.target_log_probs(batch)
        if self.per == "example":
            turns = [scored for example in batch.examples for _, scored in example.parts()]
            losses = losses / batch.tensor([len(turn) for turn in turns for _ in turn])
        return {"loss": losses.sum() / sum(map(self.weight, batch.examples))}

    def weight(self, example: Example) -> float:
        return len(example.target) if self.per == "token" else 1 + len(example.between)
