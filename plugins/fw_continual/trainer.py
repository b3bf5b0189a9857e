"""The trainer's preset for a task, and the algorithm that decides a path."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import attrs
import torch

from fw import Batch, Lazy, Model, StageContext, Training, UserError, register
from fw.config import Natural, located
from fw.core import DataScheduler, Objective, select
from fw.optim import ParamGroup
from fw.train import Trainer
from fw_continual import objective  # noqa: F401 (registers the default)
from fw_continual.model import Update, continual

log = logging.getLogger("fw.continual")


@register("stage", "task_trainer")
@attrs.frozen(kw_only=True)
class TaskTrainer(Trainer):
    """A trainer for the newest task. Biases outside `param_groups` do not decay.

    `update` is what may change: `all` modules, those on the task's `path`, its `new` ones, or the
    whole `network`. If that is nothing, the stage is skipped.
    """

    update: Update = "all"
    """What may change: all modules, those on the task's path, its new ones, or the whole
    network."""
    objective: Lazy[Objective] = Lazy("objective", "task_likelihood")
    data_scheduler: Lazy[DataScheduler] = Lazy("data_scheduler", "alternate")

    def dry_run(self, context: StageContext) -> bool:
        with self._trainer(context) as trainer:
            return trainer is None or Trainer.dry_run(trainer, context)

    def run(self, context: StageContext) -> dict[str, Any]:
        with self._trainer(context) as trainer:
            return {} if trainer is None else Trainer.run(trainer, context)

    @contextmanager
    def _trainer(self, context: StageContext) -> Iterator[Trainer | None]:
        model = continual(context.model)
        before, model.update = model.update, self.update
        try:
            names = model.default_trainable()
            if not names and self.trainable is None:
                log.info("%s: skipped, since the task kept no new module.", context.id)
                yield None
            elif self._needs_bias_group(model, names):
                biases = ParamGroup(name="biases", match=["bias"], weight_decay=0)
                yield attrs.evolve(self, param_groups=[*self.param_groups, biases])
            else:
                yield self
        finally:
            model.update = before

    def _needs_bias_group(self, model: Model, names: list[str]) -> bool:
        decays = "weight_decay" in self.optimizer.call.defaults
        if self.trainable is not None:
            with located(".trainable"):
                names = select(dict(model.named_parameters()), self.trainable)
        with located(".param_groups"):
            grouped = {name for group in self.param_groups for name in select(names, group.match)}
        return decays and any(name.endswith(".bias") for name in set(names) - grouped)


@register("algorithm", "decide_path")
class DecidePath:
    """Supervised steps, in which the choices stand still for the first `warmup_epochs`.

    Args:
        warmup_epochs: The number of first epochs in which the new modules train, and the choices do
            not.
    """

    uses_engine = True

    def __init__(self, training: Training, warmup_epochs: Natural = 3) -> None:
        self.training, self.model = training, continual(training.model)
        self.warmup_steps = warmup_epochs * training.data["train"].steps_per_epoch
        if not self.model.choices:
            raise UserError("there is no path to decide: that takes a task before this one.")
        if self.warmup_steps >= training.max_steps:
            raise UserError("the choices would never train. Lower it.", ".warmup_epochs")

    def step(
        self, step: int, data: Mapping[str, Iterator[list[Batch]]]
    ) -> Mapping[str, torch.Tensor | float]:
        self.model.choices_frozen = step < self.warmup_steps
        values = self.training.accumulate(next(data["train"]))
        self.training.updater.step()
        self.model.choices_frozen = False
        return values
