"""The `trainer` stage: its settings and its set-up."""

import gc
import logging
import math
import sys
import weakref
from collections.abc import Collection, Iterable, Sequence
from typing import Any, Literal

import attrs

from fw.base.errors import located, suggest
from fw.config import Count, DataKey, Fraction, Lazy, UserError, register, with_defaults
from fw.config.construct import walk
from fw.core import (
    Algorithm,
    Context,
    DataScheduler,
    Evaluator,
    LRScheduler,
    Objective,
    Runtime,
    Stage,
    StageContext,
    Stateful,
)
from fw.core.building import conditions
from fw.core.runs.checkpoints import Checkpoint
from fw.core.runtime.randomness import GlobalRandom
from fw.data import Feed
from fw.data.schedulers.episodes import yields_episodes
from fw.evaluation.classification import Classification
from fw.evaluation.defaults import default_evaluators, reported_scores
from fw.evaluation.loss_evaluator import Loss
from fw.evaluation.scoring import dry_run, score_names
from fw.optim import UpdateRule
from fw.optim.scheduler_adapter import build_schedule
from fw.train.best import Best
from fw.train.heaviest_step import try_heaviest_step
from fw.train.loop import Loop, LoopSettings
from fw.train.objectives.likelihood import Likelihood, check_learnable
from fw.train.objectives.validation import ObjectiveScores
from fw.train.parallel.engines import Engine, Sharded, choose_engine, uses_engine
from fw.train.trainable import choose_trainable
from fw.train.training import MAIN, Training

log = logging.getLogger(__name__)


@register("stage", "trainer")
@attrs.frozen(kw_only=True)
class Trainer(UpdateRule, Stage):
    """Calls the algorithm once a step, and reports, evaluates and saves when due."""

    max_steps: Count | None = None
    """The number of steps. Give this or `epochs`."""
    epochs: Count | None = None
    """The number of passes over the data."""
    data: DataKey = DataKey("train")
    """The key of the data set to train on."""
    val_data: DataKey | None = None
    """The key of the held-out set for the default evaluators. By default it is `val`."""
    batch_size: Count = 16
    """The number of examples in a step, over all ranks."""
    micro_batch_size: Count | None = None
    """The number of examples in a forward pass. It changes the memory, and not the gradient."""
    trainable: Sequence[str] | None = None
    """Name patterns for the parameters that train. By default they are all, or the adapters in
    use."""
    algorithm: Lazy[Algorithm] = Lazy("algorithm", "supervised")
    """What happens in a step."""
    objective: Lazy[Objective] = Lazy("objective", "likelihood")
    """The loss."""
    data_scheduler: Lazy[DataScheduler] = Lazy("data_scheduler", "shuffle")
    """What chooses each step's examples."""
    evaluators: Sequence[Evaluator] | None = None
    """What scores the model. By default it is the loss on the held-out set, if there is one."""
    eval_at_start: bool = False
    """Whether to evaluate before the first step too."""
    report_every_n: Count = 10
    """The number of steps between two records of the training values."""
    eval_every_n: Count | Literal["epoch"] | None = 100
    """The number of steps between two evaluations. With null, there is one at the end."""
    save_every_n: Count | Literal["epoch"] | None = 100
    """The number of steps between two checkpoints. With null, there is one at the end."""
    keep_last: Count = 2
    """How many of the newest checkpoints are kept."""
    keep_every_n: Count | None = None
    """The checkpoints at the multiples of this step are kept too."""
    best: Best | None = None
    """The score by which the best checkpoint is kept, and training may stop early."""
    activation_checkpointing: bool = False
    """Whether each block is computed again in the backward pass, to save memory."""
    compile: bool = False
    """Whether each block goes through `torch.compile`."""
    ema_decay: Fraction | None = None
    """If it is given, a moving average of the weights with this decay is evaluated and saved."""

    places_model = True
    keeps_shape = True

    @property
    def may_have_best(self) -> bool:
        return self.best is not None

    def validate(self, data_keys: Collection[str]) -> None:
        if (self.max_steps is None) == (self.epochs is None):
            raise UserError("give exactly one of max_steps and epochs. (null removes one.)")
        with_defaults(Algorithm, self.algorithm.component.factory).validate(self)
        # The model and the objective decide the rest, which is checked when they are known.
        scores = score_names(self.evaluators or ())
        if self._held_out in data_keys and self.evaluators is None:
            scores = self._possible_scores()
        if not self._has_likelihood and (self.val_data or self._of_held_out(scores)):
            scores += self._of_held_out(self._watched_scores().values())
            scores += [f"{self._held_out}/objective"]
        self._check_watched(scores)

    def adjustable(self, finished: bool) -> Collection[str]:
        always = ["micro_batch_size", "report_every_n", "save_every_n", "keep_last", "keep_every_n"]
        always += ["activation_checkpointing", "compile"]
        evaluation = ["evaluators", "val_data", "eval_every_n", "eval_at_start"]
        return always if self._watched_scores() else always + evaluation

    def extendable(self) -> Collection[str]:
        return ("max_steps", "epochs")

    def dry_run(self, context: StageContext) -> bool:
        loop = self._set_up(context)
        if conditions().weightless:
            try_heaviest_step(loop)
            dry_run(loop.evaluators, context)  # again, now that the optimizer has its state
        elif conditions().takes_step:
            loop.try_step()
        return True

    def run(self, context: StageContext) -> dict[str, Any]:
        loop = self._set_up(context)
        scores = loop.run()
        optimizers = [weakref.ref(each.optimizer) for each in loop.training.updaters.values()]
        is_sharded = isinstance(loop.training.engine, Sharded)
        loop.training._kept.clear()  # an algorithm refers back to it
        loop.training._algorithm = context._training = None
        del loop
        # The collector does not see a device's bytes, so a cycle could last for whole stages.
        if is_sharded or any(optimizer() for optimizer in optimizers):
            gc.collect()
        return scores

    def _restore(
        self, context: Any, checkpoint: Checkpoint | None, with_algorithm: bool = False
    ) -> Training:
        """The objective, and perhaps the algorithm, as at that checkpoint: only to score with."""
        GlobalRandom(context.runtime.device).seed(context.seeds.init)
        choose_trainable(context.model, self.trainable)
        objective = self.objective.build()
        engine = Engine(context.model, objective, context.runtime)
        training = Training(context, engine, objective, self._feed())
        training.max_steps = self.max_steps or context.step or 1
        if hasattr(objective, "setup"):
            self._add_data(training)
        self._add_parameters(training)
        if with_algorithm:
            self._add_algorithm(training)
        if checkpoint and (with_algorithm or training._parts.has_state):
            training._load_for_scoring(checkpoint.load_state()["training"])
        return training

    @property
    def _has_likelihood(self) -> bool:
        return self.objective.component.factory is Likelihood

    @property
    def _validates_objective(self) -> bool:
        return not self._has_likelihood

    @property
    def _held_out(self) -> DataKey:
        return self.val_data or DataKey("val")

    def _of_held_out(self, scores: Iterable[str]) -> list[str]:
        return [name for name in scores if name.startswith(f"{self._held_out}/")]

    def _possible_scores(self) -> list[str]:
        """Those that a default evaluator may report."""
        if chosen := self._evaluators_of_algorithm(self._held_out):
            return score_names(chosen)
        return [*Loss(self._held_out).scores, *Classification(data=self._held_out).scores[1:]]

    def _default_evaluators(self, context: Context, data: str) -> list[Evaluator]:
        chosen = self._evaluators_of_algorithm(data)
        return chosen or default_evaluators(context, data, self._has_likelihood)

    def _evaluators_of_algorithm(self, data: str) -> list[Evaluator]:
        return list(
            with_defaults(Algorithm, self.algorithm.component.factory).default_evaluators(
                self, data
            )
        )

    def _check_watched(self, scores: Collection[str]) -> None:
        for place, metric in self._watched_scores(scores).items():
            if metric not in scores:
                hint = suggest(metric, scores) if scores else "Add data.val, or evaluators."
                raise UserError(f'no evaluator reports "{metric}". {hint}', place)
            if self.eval_every_n is None:
                raise UserError("this needs evaluations during training. Set eval_every_n.", place)

    def _feed(self) -> Feed:
        return Feed(examples=(), batch_size=self.batch_size, micro_batch_size=self.micro_batch_size)

    def _describe_step(self) -> str:
        return f"{self.batch_size} examples"

    def _set_up(self, context: StageContext) -> Loop:
        has_default = self.evaluators is None and self._held_out in context.data_keys
        evaluators = (
            self._default_evaluators(context, self._held_out)
            if has_default
            else list(self.evaluators or ())
        )
        per_rank = math.ceil(self.batch_size / context.runtime.ranks.size)
        context.batch_size = min(per_rank, self.micro_batch_size or per_rank)
        dry_run(evaluators, context)
        if self.evaluators is None and not has_default:
            log.info("%s: nothing is evaluated, since there is no data.val.", context.id)
        self._check_context(context)
        parameter_counts = choose_trainable(context.model, self.trainable)
        training = context._training = self._training(context)
        if own_count := sum(each.numel() for each in training._parts.parameters().values()):
            parameter_counts += f", and {own_count:,} of the objective's,"
        algorithm = self._add_algorithm(training)
        scores = reported_scores(evaluators, context)
        has_val = has_default or self.val_data or self._of_held_out(scores)
        if has_val and self._held_out in context.data_keys and self._validates_objective:
            own = ObjectiveScores(training, self._held_out, scores)
            own.find_scores(context)
            scores = [*scores, *own.scores]
            evaluators += [own] if own.scores else []
        if not conditions().weightless:
            self._check_watched(scores)
        log.info(
            "%s: %d steps of %s, training %s on %s.",
            context.id,
            training.max_steps,
            self._describe_step(),
            parameter_counts,
            _describe_runtime(context.runtime),
        )
        settings = {name: getattr(self, name) for name in attrs.fields_dict(LoopSettings)}
        settings["best"] = self.best and self.best.following(scores, self._held_out)
        loop = Loop(LoopSettings(**settings), training, algorithm, evaluators)
        watched = {*self._watched_scores().values(), loop.best.rule and loop.best.rule.metric}
        for each in evaluators:
            if isinstance(each, ObjectiveScores):
                each.is_needed = not watched.isdisjoint(each.scores)
        return loop

    def _check_context(self, context: StageContext) -> None:
        if (self.activation_checkpointing or self.compile) and not context.model.blocks():
            raise UserError("activation_checkpointing and compile need a model with blocks().")
        if context.runtime.parallel == "fsdp" and not uses_engine(self.algorithm):
            raise UserError(
                f'the algorithm "{self.algorithm.component.name}" runs its own backward passes, '
                "which FSDP2 cannot serve. Use parallel: 'ddp'."
            )

    def _training(self, context: StageContext) -> Training:
        objective = self.objective.build()
        trains_model = any(each.requires_grad for each in context.model.parameters())
        can_use_engine = uses_engine(self.algorithm) and (
            trains_model or context.runtime.parallel == "fsdp"
        )
        engine = choose_engine(context.runtime, can_use_engine)
        training = Training(
            context, engine(context.model, objective, context.runtime), objective, self._feed()
        )
        self._add_data(training)
        self._add_parameters(training)
        return training

    def _add_data(self, training: Training) -> None:
        # Other objectives, and a plugin's algorithm, may need prompts alone.
        if self._has_likelihood and self.algorithm.component.provider.startswith("fw."):
            examples = training.context.examples(self.data)
            with located(f"data.{self.data}"):
                check_learnable(
                    training.model, examples, bool(yields_episodes(self.data_scheduler))
                )
        training.examples = training.context.examples(self.data)
        training.add_data(MAIN, self.data, self.data_scheduler)
        training.max_steps = (
            self.max_steps or (self.epochs or 0) * training.data[MAIN].steps_per_epoch
        )

    def _add_parameters(self, training: Training) -> None:
        with located(self.objective.place):
            training._set_up_objective()
        own = training._parts.parameters().items()
        training.add_updater(MAIN, [*training.model.named_parameters(), *own], self)

    def _add_algorithm(self, training: Training) -> Algorithm:
        algorithm = training._algorithm = self.algorithm.build(training)
        if isinstance(algorithm, Stateful):
            training.keep("algorithm", algorithm)
        return algorithm

    def _watched_scores(self, reported: Collection[str] = ()) -> dict[str, str]:
        """The scores that steer training, by the place that names each."""
        watched = (
            {".best.metric": self.best.following(reported, self._held_out).metric}
            if self.best
            else {}
        )
        for part in walk([*self.schedules(), self.algorithm]):
            if isinstance(part, Lazy) and part.kind == "lr_scheduler":
                schedule = with_defaults(LRScheduler, build_schedule(part, sys.maxsize))
                if schedule.metric:
                    watched[part.place] = schedule.metric
        return watched


def _describe_runtime(runtime: Runtime) -> str:
    device = "shapes alone" if runtime.device.type == "meta" else runtime.device.type
    description = f"{device} in {runtime.precision}"
    if runtime.ranks.size > 1:
        description += f", on {runtime.ranks.size} ranks ({runtime.parallel})"
    return description
