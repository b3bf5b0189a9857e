"""Ordinary training: the `supervised` algorithm."""

from collections.abc import Iterator, Mapping

import torch

from fw.config import UserError, register
from fw.core import Batch
from fw.data.schedulers.episodes import yields_episodes
from fw.train.trainer import Trainer
from fw.train.training import Training


@register("algorithm", "supervised")
class Supervised:
    """One update a step, down the gradient of the trainer's objective."""

    uses_engine = True

    def __init__(self, training: Training) -> None:
        self.training = training

    @staticmethod
    def validate(trainer: Trainer) -> None:
        if yields_episodes(trainer.data_scheduler):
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
