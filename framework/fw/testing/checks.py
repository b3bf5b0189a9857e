"""Running an experiment in several ways that must all give the same result."""

import os
import tempfile
import traceback
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import attrs
import torch

from fw.base.errors import suggest
from fw.config import UserError, register
from fw.core import Batch, Run, Stage, StageContext
from fw.core.runs.weights import weights
from fw.core.runtime.randomness import private_random
from fw.experiment import Experiment
from fw.experiment.plan import stage_configs
from fw.testing.conditions import (
    Crash,
    crashing,
    damped,
    meta_outside_trainers,
    with_config,
    with_trainers,
)
from fw.testing.dropout import without_dropout
from fw.testing.two_ranks import train_on_two_ranks
from fw.tracking.console import quiet
from fw.train import Trainer

CHECKS = ("resume", "micro_batches", "ranks", "evaluation", "reload", "device")

_TOLERANCE = 1e-5


def check(experiment: Experiment | str | os.PathLike[str], only: Collection[str] = CHECKS) -> None:
    """Trains a small experiment about eight times, on the CPU in fp32, and compares the results.

    Raises AssertionError with every check that failed.
    """
    if unknown := sorted(set(only) - set(CHECKS)):
        raise UserError(f'unknown check "{unknown[0]}". {suggest(unknown[0], CHECKS)}')
    if not isinstance(experiment, Experiment):
        experiment = Experiment.load(experiment)
    failures = []
    with tempfile.TemporaryDirectory() as folder, quiet():
        checks = _Checks(experiment, Path(folder))
        checks.plain  # noqa: B018 (an experiment that cannot run at all raises its own error)
        for name in only:
            try:
                getattr(checks, name)()
            except Exception as error:
                has_message = isinstance(error, AssertionError) and error.args
                detail = str(error) if has_message else traceback.format_exc()
                failures.append(f"{name}: {getattr(checks, name).__doc__}\n{detail}")
    if failures:
        raise AssertionError("\n\n".join(failures))


class _Checks:
    """Each check's docstring is what its failure means."""

    def __init__(self, experiment: Experiment, folder: Path) -> None:
        self.experiment = with_config(experiment, loggers=[], device="cpu", precision="fp32")
        self.plan, self.folder = self.experiment.plan, folder

    def resume(self) -> None:
        """An interrupted run differs. Is some state missing from a state_dict or training.keep?"""
        experiment, run = with_trainers(self.experiment, lambda _: {"save_every_n": 1}), None
        with crashing():
            while run is None:
                with suppress(Crash):
                    run = experiment.train(self.folder / "resume")
        _compare(run, self.plain, 0)

    def micro_batches(self) -> None:
        """Splitting the batch changes the result. Is each loss weighted by batch.share, and
        is all noise but dropout keyed by seed, step and row?"""
        trainers = [each.stage for each in self.plan.stages if isinstance(each.stage, Trainer)]
        assert all(each.batch_size > 1 for each in trainers), "A batch of 1 cannot be split."
        with without_dropout():
            run = self._split(_unequal).train(self.folder / "micro_batches")
        _compare(run, self.unsplit, _TOLERANCE)

    def ranks(self) -> None:
        """Two ranks differ from one. Does all learning go through an updater, with keyed noise?"""
        run = train_on_two_ranks(self._split(lambda _: None), self.folder / "ranks")
        _compare(run, self.unsplit, _TOLERANCE)

    def evaluation(self) -> None:
        """Evaluating changes training. Does an evaluator or the model alter something in eval()?"""
        experiment = with_trainers(
            self.experiment,
            lambda trainer: {"callbacks": [{"name": "testing_evaluate", "data": trainer.data}]},
        )
        _compare(experiment.train(self.folder / "evaluation"), self.plain, 0)

    def reload(self) -> None:
        """A saved model gives other outputs. Is something kept outside its state_dict and shape?"""
        used = [key for stage in self.plan.stages for key in stage.data_keys]
        key = next(key for key in [*used, *self.plan.data] if key in self.plan.given_data)
        stages, is_used = [], False
        configs = stage_configs(self.experiment.config)
        for planned, (_, config) in zip(self.plan.stages, configs, strict=True):
            is_used = is_used or key in planned.data_keys
            reload = {"name": "testing_reload", "after": planned.id, "key": key, "is_used": is_used}
            stages += [config, {"id": f"{planned.id}-reloaded", **reload}]
        with_config(self.experiment, train=None, stages=stages).train(self.folder / "reload")

    def device(self) -> None:
        """A tensor is made without a device, and would not be on the GPU. Use batch.tensor."""
        experiment = with_trainers(self.experiment, lambda _: {"callbacks": ["testing_meta"]})
        with meta_outside_trainers():
            run = experiment.train(self.folder / "device")
        _compare(run, self.plain, 0)

    @cached_property
    def plain(self) -> Run:
        return self.experiment.train(self.folder / "plain")

    @cached_property
    def unsplit(self) -> Run:
        with without_dropout():
            return self._split(lambda _: None).train(self.folder / "unsplit")

    def _split(self, size: Callable[[int], int | None]) -> Experiment:
        """`size` gives each trainer's micro-batch size, from its batch size."""
        return with_trainers(
            damped(self.experiment), lambda trainer: {"micro_batch_size": size(trainer.batch_size)}
        )


@register("stage", "testing_reload")
@attrs.frozen
class _Reload(Stage):
    """Compares the model that it is handed with the one that the stage before it has saved."""

    after: str
    """The id of that stage."""
    key: str
    """The data set to compare them on."""
    is_used: bool
    """Whether a stage has read it yet. If not, it may need tokens that a later one adds."""

    keeps_shape = True

    def dry_run(self, context: StageContext) -> bool:
        return True

    def run(self, context: StageContext) -> dict[str, Any]:
        try:
            batch = Batch(context.examples(self.key)[:4])
        except UserError:
            if self.is_used:
                raise
            return {}
        outputs = []
        for model in (Run(context.folder.parents[1]).load_model(self.after), context.model):
            with torch.no_grad(), private_random(batch.device, 0):
                outputs.append(model.eval()(batch))
        _assert_close(outputs[0], outputs[1], 0, f"The outputs after stage {self.after}")
        return {}


def _unequal(batch_size: int) -> int:
    """A micro-batch size of just over half, so that the parts differ where they can."""
    return batch_size // 2 + 1 if batch_size > 2 else 1


def _assert_close(
    actual: Any, expected: Any, tolerance: float, what: str, relative: float = 0
) -> None:
    torch.testing.assert_close(
        actual,
        expected,
        rtol=relative,
        atol=tolerance,
        equal_nan=True,
        msg=lambda why: f"{what} differ. {why}",
    )


def _compare(run: Run, expected: Run, tolerance: float) -> None:
    def numbers(each: Run) -> dict[str, float]:
        records = [(f"{r['stage']} step {r['step']}", r) for r in each.metrics]
        return {
            f"{where}: {name}": float(value)
            for where, values in [*records, *each.results.items()]
            for name, value in values.items()
            if name != "elapsed" and isinstance(value, int | float)
        }

    _assert_close(numbers(run), numbers(expected), tolerance, "The metrics", 10 * tolerance)
    for stage in expected.stages():
        ours, theirs = (weights(each.load_model(stage.id)) for each in (run, expected))
        _assert_close(ours, theirs, tolerance, f"The weights after stage {stage.id}")
