"""The `trainer` stage: its settings, its set-up, and the only training loop."""

import logging
import sys
from collections.abc import Collection, Sequence
from typing import Any

import attrs

from fw.config import Count, DataKey, Lazy, UserError, register
from fw.config.construct import walk
from fw.config.errors import located, suggest
from fw.core import Algorithm, DataScheduler, Evaluator, Objective, Stage, StageContext, Stateful
from fw.core.metrics import Averages
from fw.core.patterns import select
from fw.core.randomness import GlobalRandom
from fw.evaluation.scoring import score, score_names
from fw.optim import UpdateRule
from fw.tracking import Progress
from fw.train.best import Best, BestSoFar
from fw.train.training import MAIN, Training

log = logging.getLogger(__name__)


@register("stage", "trainer")
@attrs.frozen(kw_only=True)
class Trainer(UpdateRule, Stage):
    """Calls the algorithm once a step, and reports, evaluates and saves when due."""

    max_steps: Count | None = None
    epochs: Count | None = None
    data: DataKey = DataKey("train")
    batch_size: Count = 16
    micro_batch_size: Count | None = None
    trainable: Sequence[str] | None = None
    algorithm: Lazy[Algorithm] = Lazy("algorithm", "supervised")
    objective: Lazy[Objective] = Lazy("objective", "likelihood")
    data_scheduler: Lazy[DataScheduler] = Lazy("data_scheduler", "shuffle")
    evaluators: Sequence[Evaluator] | None = None
    eval_at_start: bool = False
    report_every_n: Count = 10
    eval_every_n: Count | None = 100
    save_every_n: Count | None = 100
    keep_last: Count = 2
    keep_every_n: Count | None = None
    best: Best | None = None

    def validate(self, data_keys: Collection[str]) -> None:
        if (self.max_steps is None) == (self.epochs is None):
            raise UserError("give exactly one of max_steps and epochs. (null removes one.)")
        scores = score_names(self.evaluators_for(data_keys))
        for place, metric in self._watched_scores().items():
            if metric not in scores:
                hint = suggest(metric, scores) if scores else "Add data.val, or evaluators."
                raise UserError(f'no evaluator reports "{metric}". {hint}', place)
            if self.eval_every_n is None:
                raise UserError("this needs evaluations during training. Set eval_every_n.", place)

    def adjustable(self) -> Collection[str]:
        always = ["micro_batch_size", "report_every_n", "save_every_n", "keep_last", "keep_every_n"]
        evaluation = ["evaluators", "eval_every_n", "eval_at_start"]
        return always if self._watched_scores() else always + evaluation

    def extendable(self) -> Collection[str]:
        return ("max_steps", "epochs")

    def rehearse(self, context: StageContext) -> bool:
        _Loop(self, context)
        return True

    def run(self, context: StageContext) -> dict[str, Any]:
        return _Loop(self, context).run()

    def evaluators_for(self, data_keys: Collection[str]) -> Sequence[Evaluator]:
        if self.evaluators is not None:
            return self.evaluators
        return [Lazy[Evaluator]("evaluator", "loss").build()] if "val" in data_keys else []

    def set_up(self, context: StageContext) -> tuple[Training, Algorithm]:
        parameters = dict(context.model.named_parameters())
        with located(".trainable"):
            chosen = context.model.default_trainable()
            trainable = set(
                chosen if self.trainable is None else select(parameters, self.trainable)
            )
        for name, parameter in parameters.items():
            parameter.requires_grad_(name in trainable)

        training = Training(context, self.objective.build(), self.batch_size, self.micro_batch_size)
        training.add_data(MAIN, self.data, self.data_scheduler)
        training.max_steps = (
            self.max_steps or (self.epochs or 0) * training.data[MAIN].steps_per_epoch
        )
        training.add_updater(MAIN, parameters.items(), self)
        algorithm = self.algorithm.build(training)
        if isinstance(algorithm, Stateful):
            training.keep("algorithm", algorithm)
        log.info(
            "%s: %d steps of %d examples, training %s of %s parameters on %s in %s.",
            *(context.id, training.max_steps, self.batch_size),
            f"{sum(parameters[name].numel() for name in trainable):,}",
            f"{sum(parameter.numel() for parameter in parameters.values()):,}",
            *(context.runtime.device, context.runtime.precision),
        )
        return training, algorithm

    def _watched_scores(self) -> dict[str, str]:
        """The scores that steer training, by the place that names each."""
        watched = {".best.metric": self.best.metric} if self.best else {}
        for part in walk([*self.schedules(), self.algorithm]):
            is_schedule = isinstance(part, Lazy) and part.kind == "lr_scheduler"
            if is_schedule and (metric := getattr(part.build(sys.maxsize), "metric", None)):  # type: ignore[union-attr]
                watched[part.place] = metric
        return watched


class _Loop:
    def __init__(self, trainer: Trainer, context: StageContext) -> None:
        self.trainer, self.context = trainer, context
        context.batch_size = min(trainer.batch_size, trainer.micro_batch_size or trainer.batch_size)
        self.evaluators = trainer.evaluators_for(context.data_keys)
        if trainer.evaluators is None and self.evaluators:
            context.examples("val")  # a fault in it should show now, not at the first evaluation
        elif trainer.evaluators is None:
            log.info("%s: nothing is evaluated, since there is no data.val.", context.id)
        self.training, self.algorithm = trainer.set_up(context)
        self.averages = self.training.keep("averages", Averages())
        self.best = self.training.keep("best", BestSoFar(trainer.best))
        # Kept last, so restored last: nothing can draw from it afterwards.
        self.training.keep("random", GlobalRandom(context.runtime.device)).seed(context.seeds.model)

        self.scores: dict[str, float] = {}
        self.reported = not (trainer.eval_at_start and self.evaluators)
        if context.resumed:
            state = context.resumed.load_state()
            self.scores, self.reported = state["scores"], state["reported"]
            self.training.load_state_dict(state["training"])
            self.schedule(max(context.step - 1, 0))
        self.saved = (context.step, self.reported) if context.resumed else None

    @property
    def over(self) -> bool:
        return self.context.step >= self.training.max_steps or self.best.out_of_patience

    def run(self) -> dict[str, Any]:
        context = self.context
        progress = Progress(context.id, self.training.max_steps, context.step)
        context.model.train()
        with context.signals.held(), progress:
            if not self.reported:
                self.after_step(progress)
            while not self.over and not context.signals.pending:
                self.take_step(progress)
                self.after_step(progress)
            self.save()
        if self.best.out_of_patience:
            log.info("Stopped early: no improvement since step %s.", self.best.step)
        return self.scores | self.best.results()

    def schedule(self, step: int) -> None:
        for updater in self.training.updaters.values():
            updater.schedule(step)

    def take_step(self, progress: Progress) -> None:
        self.schedule(self.context.step)
        values = self.algorithm.step(self.context.step, self.training.data)
        self.context.step += 1
        self.scores, self.reported = {}, False
        self.averages.add({f"{MAIN}/{name}": value for name, value in values.items()})
        for name, updater in self.training.updaters.items():
            for norm in updater.pop_norms():
                self.averages.add({f"{name}/grad_norm": norm})
        progress.update(self.context.step, self.training.tokens)
        # On a GPU, reading the loss would make the host wait, so the bar shows the last report's.
        if "loss" in values and self.context.runtime.device.type == "cpu":
            progress.show(loss=self.averages.latest(f"{MAIN}/loss"))

    def after_step(self, progress: Progress) -> None:
        trainer, step = self.trainer, self.context.step

        def due(interval: int | None) -> bool:
            return step == 0 or (interval is not None and step % interval == 0)

        evaluating = bool(self.evaluators) and (due(trainer.eval_every_n) or self.over)
        if evaluating:
            self.evaluate(periodic=due(trainer.eval_every_n))
        record = {}
        if step and (due(trainer.report_every_n) or self.over):
            record = self.averages.pop()
            for name, updater in self.training.updaters.items():
                record |= {f"{name}/{label}": rate for label, rate in updater.rates().items()}
        if record := record | self.scores:
            self.context.log(record)
            progress.report(record, routine=not evaluating)
        if f"{MAIN}/loss" in record:
            progress.show(loss=record[f"{MAIN}/loss"])
        self.reported = True
        if (step and due(trainer.save_every_n)) or self.best.step == step:
            self.save()

    def evaluate(self, periodic: bool) -> None:
        try:
            with self.context.signals.held(False):  # an evaluation may take too long to wait for
                self.scores = score(self.evaluators, self.context)
        except BaseException:
            if self.context.step:
                self.save()  # the next attempt begins with this evaluation
            raise
        self.best.observe(self.context.step, self.scores, periodic)
        if periodic:
            for updater in self.training.updaters.values():
                updater.observe(self.scores)

    def save(self) -> None:
        moment = (self.context.step, self.reported)
        if moment == self.saved:
            return
        state = {"scores": self.scores, "reported": self.reported}
        self.context.save({**state, "training": self.training.state_dict()}, self.best.step)
        self.context.checkpoints.retire(self.trainer.keep_last, self.trainer.keep_every_n)
        self.saved = moment
