"""Running an experiment in several ways that must all give the same result."""

import os
import tempfile
import traceback
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch

from fw.base.errors import suggest
from fw.config import UserError
from fw.core import Batch, Run, StageContext
from fw.core.runs.weights import weights
from fw.core.runtime.randomness import private_random
from fw.experiment import Experiment
from fw.experiment.plan import stage_configs
from fw.experiment.runner import Runner
from fw.testing import conditions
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
        self.plan, self.folder = experiment._plan, folder
        self.source = next(iter(self.plan.search.folders), None)

    def resume(self) -> None:
        """An interrupted run differs. Is some state missing from a state_dict or training.keep?"""
        config, run = self._config(lambda trainer: {"save_every_n": 1}), None
        with conditions.crashing():
            while run is None:
                with suppress(conditions.Crash):
                    run = self._train("resume", config)
        _compare(run, self.plain, 0)

    def micro_batches(self) -> None:
        """Splitting the batch changes the result. Is each loss weighted by batch.share, and
        is all noise but dropout keyed by seed, step and row?"""
        trainers = [each.stage for each in self.plan.stages if isinstance(each.stage, Trainer)]
        assert all(each.batch_size > 1 for each in trainers), "A batch of 1 cannot be split."
        config = self._config(lambda trainer: {"micro_batch_size": _unequal(trainer.batch_size)})
        with conditions.comparable():
            run = self._train("micro_batches", config)
        _compare(run, self.unsplit, _TOLERANCE)

    def ranks(self) -> None:
        """Two ranks differ from one. Does all learning go through an updater, with keyed noise?"""
        config = self._config(lambda trainer: {"micro_batch_size": None})
        run = train_on_two_ranks(Experiment(config, "ranks", self.source), self.folder)
        _compare(run, self.unsplit, _TOLERANCE)

    def evaluation(self) -> None:
        """Evaluating changes training. Does an evaluator or the model alter something in eval()?"""
        with conditions.evaluating_every_step():
            run = self._train("evaluation", self._config())
        _compare(run, self.plain, 0)

    def reload(self) -> None:
        """A saved model gives other outputs. Is something kept outside its state_dict and shape?"""

        used = [key for stage in self.plan.stages for key in stage.data_keys]
        key = next(key for key in [*used, *self.plan.data] if key in self.plan.given_data)
        early = [each.id for each in takewhile(lambda s: key not in s.data_keys, self.plan.stages)]

        def compare(call: Callable[[], None], _runner: Runner, context: StageContext) -> None:
            call()
            try:
                batch = Batch(context.examples(key)[:4])
            except UserError:
                if context.id in early:  # the data may need tokens that a later stage adds
                    return
                raise
            outputs = []
            for model in (context.checkpoints.choose("last").load_model(), context.model):
                with torch.no_grad(), private_random(batch.device, 0):
                    outputs.append(model.eval()(batch))
            _assert_close(outputs[0], outputs[1], 0, f"The outputs after stage {context.id}")

        with conditions.around(Runner, "_save_final_checkpoint", compare):
            self._train("reload", self._config())

    def device(self) -> None:
        """A tensor is made without a device, and would not be on the GPU. Use batch.tensor."""
        with conditions.meta_default_device():
            run = self._train("device", self._config())
        _compare(run, self.plain, 0)

    @cached_property
    def plain(self) -> Run:
        return self._train("plain", self._config())

    @cached_property
    def unsplit(self) -> Run:
        with conditions.comparable():
            return self._train("unsplit", self._config(lambda trainer: {"micro_batch_size": None}))

    def _config(self, change: Callable[[Trainer], dict[str, Any]] = lambda _: {}) -> dict[str, Any]:
        stages = [
            config | (change(planned.stage) if isinstance(planned.stage, Trainer) else {})
            for (_, config), planned in zip(
                stage_configs(self.plan.given_config), self.plan.stages, strict=True
            )
        ]
        fixed: dict[str, Any] = {"train": None, "loggers": [], "device": "cpu", "precision": "fp32"}
        return dict(self.plan.given_config) | fixed | {"stages": stages}

    def _train(self, name: str, config: dict[str, Any]) -> Run:
        return Experiment(config, name, self.source).train(self.folder)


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
