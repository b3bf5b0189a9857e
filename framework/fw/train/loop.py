"""The only training loop."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal

import attrs

from fw.config import UserError
from fw.core import Algorithm, Evaluator, Interrupted
from fw.core.building import conditions
from fw.core.runs.logged import is_number, split_media
from fw.core.runtime.randomness import TrainingRandom
from fw.core.scores.direction import not_finite
from fw.core.text.prefixes import TokenCounts, counting_tokens
from fw.evaluation.scoring import score
from fw.tracking import Progress
from fw.tracking.console import format_values
from fw.train.averages import Averages, finite_mean
from fw.train.best import Best, BestSoFar
from fw.train.callbacks.profiling import StepProfile
from fw.train.callbacks.skips import SkippedUpdates
from fw.train.callbacks.usage import Usage
from fw.train.callbacks.weight_average import WeightAverage
from fw.train.parallel.blocks import wrapped_blocks
from fw.train.training import MAIN, Training

log = logging.getLogger(__name__)


Interval = int | Literal["epoch"] | None


@attrs.frozen(kw_only=True)
class LoopSettings:
    """The arguments of the trainer that the loop needs."""

    eval_at_start: bool
    report_every_n: int
    eval_every_n: Interval
    save_every_n: Interval
    keep_last: int
    keep_every_n: int | None
    best: Best | None
    activation_checkpointing: bool
    compile: bool
    ema_decay: float | None = None


class Loop:
    def __init__(
        self,
        settings: LoopSettings,
        training: Training,
        algorithm: Algorithm,
        evaluators: Sequence[Evaluator],
    ) -> None:
        self.settings, self.training, self.algorithm = settings, training, algorithm
        self.evaluators = evaluators
        self.context = context = training.context
        self.runtime = runtime = context.runtime
        self.averages = training.keep("averages", Averages(runtime.ranks))
        self.skips = training.keep("skips", SkippedUpdates(runtime.precision))
        self.best = training.keep("best", BestSoFar(settings.best))
        self.average = None
        if settings.ema_decay is not None:
            average = WeightAverage(training.model, settings.ema_decay)
            self.average = training.keep("fw/weight_average", average)
        # Kept last, so restored last: nothing can draw from it afterwards.
        training.keep("random", TrainingRandom(runtime, context.seeds.model, context.step))

        self.tokens, self.usage = TokenCounts(), Usage(runtime)
        self.scores: dict[str, float] = {}
        self.reported = not (settings.eval_at_start and evaluators)
        if context.resumed:
            state = context.resumed.load_state()
            self.scores, self.reported = state["scores"], state["reported"]
            training.load_state_dict(state["training"])
            self.schedule(max(context.step - 1, 0))
        self.saved = (context.step, self.reported) if context.resumed else None

    @property
    def finished(self) -> bool:
        return self.context.step >= self.training.max_steps or self.best.out_of_patience

    def run(self) -> dict[str, Any]:
        settings, model = self.settings, self.training._train_mode()
        self.context.model = model  # under FSDP2, the sharded copy
        progress = Progress(self.context.id, self.training.max_steps, self.context.step)
        blocks = wrapped_blocks(model, settings.activation_checkpointing, settings.compile)
        profile = (
            StepProfile(self.context, self.training.max_steps) if conditions().profiles else None
        )
        with self.runtime.signals.held(), progress, blocks:
            if not self.reported:
                self.after_step(progress)
            while not self.finished and not self.runtime.signalled():
                with profile.step() if profile else nullcontext(), self.usage.timing():
                    self.take_step(progress)
                self.after_step(progress)
            self.save()
            self.runtime.stop_if_signalled()
        self.skips.check_progress(MAIN, self.context.step)
        if self.average:
            self.average.swap()
        self.training.engine.finish(self.context)
        self.tell_of_shared_prefixes()
        if self.best.out_of_patience:
            log.info("Stopped early: no improvement since step %s.", self.best.step)
        return self.scores | self.best.results()

    def try_step(self) -> None:
        """For `fw check --step`: one step and one evaluation, of which nothing is saved."""
        self.training._train_mode()
        with wrapped_blocks(self.training.model, self.settings.activation_checkpointing, False):
            values = self.algorithm.step(0, self.training.data)
        self.training.model.eval()
        self.record_step(values)
        self.skips.explain()
        window = self.averages.pop().items()
        record = {name: each[0] for name, each in window if not name.endswith("/grad_norm")}
        record |= score(self.evaluators, self.context)
        log.info("%s: one step.  %s", self.context.id, format_values(record))
        if lost := not_finite(record):
            raise UserError(
                f"after one step, {lost[0]} is not finite. Check the loss and the data."
            )

    def schedule(self, step: int) -> None:
        for updater in self.training.updaters.values():
            updater.schedule(step)

    def take_step(self, progress: Progress) -> None:
        self.schedule(self.context.step)
        try:
            with counting_tokens(self.tokens):
                values = self.algorithm.step(self.context.step, self.training.data)
        except UserError:
            if self.training._is_between_steps and self.context.step:
                self.save()
                log.info("Step %d is saved. The same command goes on from it.", self.context.step)
            raise
        self.context.step += 1
        self.scores, self.reported = {}, False
        self.record_step(values)
        if self.average:
            self.average.update()
        progress.update(self.context.step, self.training.tokens)
        # On a GPU, reading the loss would make the host wait, so the bar shows the last report's.
        if self.runtime.device.type == "cpu":
            self.skips.explain()
            if is_number(values.get("loss")):
                progress.show(loss=self.averages.latest(f"{MAIN}/loss"))

    def record_step(self, values: Mapping[str, Any]) -> None:
        numbers, media = split_media({f"{MAIN}/{name}": value for name, value in values.items()})
        self.averages.add(numbers)
        if media:
            self.context._log_media(media)
        examples = self.training._pop_drawn()
        for name, updater in self.training.updaters.items():
            for norms in updater._gradient_norms:
                self.skips.note(self.context.step, examples, norms)
            for norm in updater.pop_norms():
                self.averages.add({f"{name}/grad_norm": norm})

    def averaged(self) -> AbstractContextManager[None]:
        """Inside, the model has the weights that are evaluated and saved."""
        return self.average.applied() if self.average else nullcontext()

    def after_step(self, progress: Progress) -> None:
        settings, step = self.settings, self.context.step

        def due(interval: Interval) -> bool:
            if interval == "epoch":
                interval = self.training.data[MAIN].steps_per_epoch
            return step == 0 or (interval is not None and step % interval == 0)

        evaluating = bool(self.evaluators) and (due(settings.eval_every_n) or self.finished)
        saving = bool(step) and due(settings.save_every_n)
        reporting = step and (due(settings.report_every_n) or self.finished)
        if evaluating or saving or reporting:
            self.usage.wait_for_device()
            self.skips.explain()
        if evaluating and self.runtime.ranks.size > 1 and (saving or self.finished):
            self.save()  # if one rank fails in the evaluation, they can no longer save together
        if evaluating:
            self.evaluate(periodic=due(settings.eval_every_n))
        record = self.since_last_report() if reporting else {}
        record |= self.scores
        if reporting:
            self.context._log_usage(self.usage.pop(self.training.tokens))
        if record:
            self.context.log(record)
            progress.report(record, routine=not evaluating)
        if f"{MAIN}/loss" in record:
            progress.show(loss=record[f"{MAIN}/loss"])
        self.reported = True
        if saving or self.best.step == step:
            self.save()

    def tell_of_shared_prefixes(self) -> None:
        """It is no metric, since it depends on how the batches were split."""
        counts = self.runtime.ranks.gather(self.tokens)
        given, run = sum(each.given for each in counts), sum(each.run for each in counts)
        if run < given:
            log.info(
                "%s: shared prefixes saved %.0f%% of the tokens (%s of %s were computed).",
                self.context.id,
                100 * (1 - run / given),
                f"{run:,}",
                f"{given:,}",
            )

    def since_last_report(self) -> dict[str, float]:
        window = self.averages.pop()
        record = {name: finite_mean(values) for name, values in window.items()}
        for name, updater in self.training.updaters.items():
            record |= {f"{name}/{label}": value for label, value in updater.settings().items()}
            norms = window.get(f"{name}/grad_norm", [])
            if skipped := self.skips.count(name, norms, self.context.step):
                record[f"{name}/skipped"] = skipped
        return record

    def evaluate(self, periodic: bool) -> None:
        # An evaluation may take too long to wait for. Several ranks stop between two batches.
        alone = self.runtime.ranks.size == 1
        try:
            with (
                self.averaged(),
                self.training.engine.evaluating(),
                self.runtime.signals.held(not alone),
            ):
                self.scores = score(self.evaluators, self.context)
        except BaseException as error:
            if self.context.step and (alone or isinstance(error, Interrupted)):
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
        self.skips.explain()
        with self.averaged():
            state = {
                "scores": self.scores,
                "reported": self.reported,
                "training": self.training.state_dict(),
            }
            self.context.save(state, self.best.step)
        if self.runtime.ranks.is_main:
            self.context.checkpoints.retire(self.settings.keep_last, self.settings.keep_every_n)
        self.saved = moment
