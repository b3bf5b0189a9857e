"""What an algorithm is given, and where it declares what more it needs."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import attrs
import torch

from fw.config import Lazy, UserError
from fw.core import Batch, DataScheduler, Objective, ReadsText, StageContext, Stateful, derive_seed
from fw.data import Feed
from fw.optim import Updater, UpdateRule
from fw.train.blocks import plain_blocks
from fw.train.engines import Engine, widen_trained

Kept = TypeVar("Kept", bound=Stateful)

MAIN = "train"


class Training:
    """Whatever is declared here is scheduled, logged and checkpointed by the trainer."""

    max_steps: int

    def __init__(
        self, context: StageContext, engine: Engine, objective: Objective, feed: Feed
    ) -> None:
        """`feed` has the trainer's batch sizes, and no examples yet."""
        self.context = context
        self.engine = engine
        self.model = engine.model
        self.runtime = context.runtime
        self.objective = objective
        self.data: dict[str, DataScheduler] = {}
        self.updaters: dict[str, Updater] = {}
        self._feeds: list[Feed] = []
        self._kept: dict[str, Stateful] = {}
        self.batch_size, self.micro_batch_size = feed.batch_size, feed.micro_batch_size
        self._template = attrs.evolve(feed, weight=objective.weight, runtime=context.runtime)

    @property
    def updater(self) -> Updater:
        """The main one, over the model's trainable parameters."""
        return self.updaters[MAIN]

    @property
    def tokens(self) -> int:
        return sum(feed.tokens for feed in self._feeds)

    def accumulate(self, batches: Sequence[Batch]) -> dict[str, torch.Tensor | float]:
        """Give the main updater the objective's gradient over a step's micro-batches.

        Returns the objective's values, to be logged: in a mix, also each data set's own.
        """
        totals: dict[str, torch.Tensor | float] = defaultdict(float)
        for number, batch in enumerate(batches, 1):
            with self.engine.micro_batch(last=number == len(batches)):
                losses = self.engine.losses(batch)
                self.engine.backward(self.updater, losses["loss"] * batch.share)
            for name, loss in losses.items():
                totals[name] += loss.detach() * batch.share
                if batch.source:
                    key, weight = batch.source
                    totals[f"{name}/{key}"] += loss.detach() * (batch.share / weight)
        return totals

    def plain_blocks(self) -> AbstractContextManager[None]:
        """Neither recomputes nor compiles them: for passes with a cache, which cannot run twice."""
        return plain_blocks(self.model)

    def add_updater(
        self, name: str, parameters: Iterable[tuple[str, torch.nn.Parameter]], rule: UpdateRule
    ) -> Updater:
        """Its rates and gradient norm are logged under `name/`."""
        trainable = [pair for pair in parameters if pair[1].requires_grad]
        if self.engine.reduces and name != MAIN:
            raise UserError("DDP and FSDP2 serve one updater. Remove the algorithm's uses_engine.")
        if name != MAIN:
            widen_trained(self.model, [parameter for _, parameter in trainable])
        updater = Updater(trainable, rule, self.max_steps, self.runtime, self.engine.reduces)
        self.updaters[name] = self.keep(f"updaters/{name}", updater)
        return updater

    def add_data(
        self,
        name: str,
        key: str,
        scheduler: Lazy[DataScheduler] = Lazy("data_scheduler", "shuffle"),
        batch_size: int | None = None,
    ) -> None:
        """Serve the data set `key` to the algorithm as `data[name]`."""
        feed = attrs.evolve(
            self._template,
            examples=self.context.examples(key),
            key=key,
            read=self.context.examples,
            batch_size=batch_size or self._template.batch_size,
            seed=derive_seed(self.context.seeds.data, name),
        )
        ends = [self.model.text._empty_target] if isinstance(self.model, ReadsText) else []
        if all(example.target in ends for example in feed.examples):
            raise UserError(
                "all its targets are empty, so it has nothing to train on.", f"data.{key}"
            )
        self._feeds.append(feed)
        self.data[name] = self.keep(f"data/{name}", scheduler.build(feed))

    def keep(self, name: str, part: Kept) -> Kept:
        """Include `part`, such as a second network, in every checkpoint."""
        if name in self._kept:
            raise ValueError(f'"{name}" is declared twice')
        self._kept[name] = part
        return part

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._kept.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, part in self._kept.items():
            part.load_state_dict(state[name])
