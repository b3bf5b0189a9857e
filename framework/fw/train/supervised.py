"""Ordinary training: the `supervised` algorithm and the likelihood objective."""

from collections.abc import Iterator, Mapping
from typing import Literal

import attrs
import torch

from fw.config import UserError, register
from fw.core import Batch, Example, Model
from fw.data.schedulers.episodes import gives_episodes
from fw.train.algorithm_context import Training
from fw.train.trainer import Trainer


@register("objective", "likelihood")
@attrs.frozen
class Likelihood:
    """Negative log-likelihood of the targets, in nats.

    `per: 'token'` averages over all scored tokens, `'example'` averages each example's own mean,
    and `'sequence'` averages each example's sum. Each turn counts as an example.
    """

    per: Literal["token", "example", "sequence"] = "token"

    def __call__(self, model: Model, batch: Batch) -> dict[str, torch.Tensor]:
        losses = batch.token_losses(model(batch))
        if self.per == "example":
            turns = [scored for example in batch.examples for _, scored in example.parts()]
            losses = losses / batch.tensor([len(turn) for turn in turns for _ in turn])
        return {"loss": losses.sum() / sum(map(self.weight, batch.examples))}

    def weight(self, example: Example) -> float:
        return len(example.target) if self.per == "token" else 1 + len(example.between)


@register("algorithm", "supervised")
class Supervised:
    """One update a step, down the gradient of the trainer's objective."""

    uses_engine = True

    def __init__(self, training: Training) -> None:
        self.training = training

    @staticmethod
    def validate(trainer: Trainer) -> None:
        if gives_episodes(trainer.data_scheduler):
            raise UserError(
                f'"{trainer.data_scheduler.component.name}" gives episodes, which are for '
                "name: 'meta_trainer'. For ordinary training, use 'shuffle'.",
                ".data_scheduler",
            )

    def step(
        self, step: int, data: Mapping[str, Iterator[list[Batch]]]
    ) -> Mapping[str, torch.Tensor | float]:
        losses = self.training.accumulate(next(data["train"]))
        self.training.updater.step()
        return losses
