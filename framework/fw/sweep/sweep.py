"""A sweep's folder, and the order of its trials."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import product
from pathlib import Path
from statistics import mean
from typing import Any

import attrs

from fw.base.paths import SearchPath
from fw.config import UserError, import_extra, suggest
from fw.config.jsonnet import evaluate_file, joined_args
from fw.config.secrets import redact, stands_for
from fw.core import Run
from fw.core.runs import storage
from fw.core.runs.locking import exclusive_lock
from fw.core.runs.upgrade import FORMAT_VERSION, check_format
from fw.core.runtime.devices import choose_device
from fw.core.runtime.signals import Signals
from fw.core.scores.direction import Mode, cost_sign
from fw.experiment.check.report import check
from fw.experiment.data_loading import Datasets
from fw.experiment.plan import Plan, check_run_name
from fw.experiment.resume import inputs
from fw.sweep import search, sharing
from fw.sweep.axes import Axis, Point, settings, trial_name
from fw.sweep.workers import Trial, run_trials
from fw.tracking.console import quiet

log = logging.getLogger(__name__)


@attrs.define(kw_only=True)
class Sweep:
    config: Path
    path: Path
    axes: Sequence[Axis]
    seeds: Sequence[int] = ()
    args: Sequence[str] = ()
    overrides: Sequence[str] = ()
    plugins: Sequence[str] = ()
    redo: str | None = None
    accept_changes: bool = False
    devices: Sequence[str | None] = (None,)
    runs: list[Path] = attrs.field(init=False, factory=list)
    failed: list[Path] = attrs.field(init=False, factory=list)

    def grid(self) -> None:
        if ranges := [axis.path for axis in self.axes if axis.is_range]:
            raise UserError(
                "a range needs a search: add --trials and --metric.", f"--vary {ranges[0]}"
            )
        self._check()
        paths = [axis.path for axis in self.axes]
        points = [dict(zip(paths, v, strict=True)) for v in product(*(a.values for a in self.axes))]
        trials = [trial for point in points for trial in self.trials(point)]
        with self._opened():
            self._run(trials)

    def search(self, budget: int, metric: str, mode: Mode | None) -> Point | None:
        """Returns the point with the best mean over the seeds."""
        sign = cost_sign(metric, mode, advice="add --mode max or --mode min")
        import_extra("optuna", "sweep")
        if not self.axes:
            raise UserError("a search needs something to --vary.")
        self._check()
        with self._opened() as record:
            space = json.loads(json.dumps(redact([*map(attrs.asdict, self.axes)])))
            if not stands_for(record.setdefault("search", space), space):
                raise UserError(f"{self.path} searched other axes. Choose another --name.")
            history = self._run_search(record, budget, metric, sign)
        scored = [(cost, number) for number, (_, cost) in enumerate(history) if cost is not None]
        return history[min(scored)[1]][0] if scored else None

    def _run_search(
        self, record: dict[str, Any], budget: int, metric: str, sign: int
    ) -> list[tuple[Point, float | None]]:
        """Returns each point with its cost, or with None if it failed."""
        history: list[tuple[Point, float | None]] = []
        points = record.setdefault("points", [])
        while len(history) < budget:
            if len(history) == len(points):
                count = min(len(self.devices), budget - len(history))
                points += search.propose(self.axes, history, count)
                if len(history) == len(points):
                    log.info("The search has tried all %d points.", len(points))
                    break
                storage.write_json(self.path / "sweep.json", record)
            batch = [
                (point, self._trials_if_valid(point)) for point in points[len(history) : budget]
            ]
            self._run([trial for _, trials in batch for trial in trials])
            history += [(point, self._cost(trials, metric, sign)) for point, trials in batch]
        return history

    def _cost(self, trials: Sequence[Trial], metric: str, sign: int) -> float | None:
        scores: list[Any] = [self._score(trial.path, metric) for trial in trials]
        return None if not scores or None in scores else sign * mean(scores)

    def _trials_if_valid(self, point: Point) -> list[Trial]:
        """A search may combine values that do not go together."""
        try:
            return self.trials(point)
        except UserError as error:
            log.warning("%s It counts as the worst.", error)
            return []

    def _name(self, point: Point, seeded: Point) -> str:
        """A trial from before there were --seeds keeps its folder."""
        name = trial_name(seeded)
        if point and self.seeds and not (self.path / name).exists():
            with suppress(UserError):
                if Run(self.path / trial_name(point)).config.get("seed", 0) == seeded["seed"]:
                    return trial_name(point)
        return name

    def trials(self, point: Point) -> list[Trial]:
        """One for each seed."""
        trials = []
        for own in [{**point, "seed": seed} for seed in self.seeds] or [dict(point)]:
            args, overrides = settings(own)
            args, overrides = [*self.args, *args], [*self.overrides, *overrides]
            name = self._name(point, own)
            try:
                config = evaluate_file(self.config, joined_args(args), overrides)
                plan = Plan(config, SearchPath((self.config.parent.resolve(),)))
            except UserError as error:
                raise UserError(str(error), f"trial {name}") from error
            name = self._name(point, own)  # again, since the plan has shown what is a secret
            options: dict[str, Sequence[object]] = {
                "config": [self.config],
                "logdir": [self.path],
                "name": [name],
            }
            options |= {"config-args": args, "set": overrides, "plugin": self.plugins}
            words = [f"--{key}={value}" for key, values in options.items() for value in values]
            if self.redo:
                words.append(f"--redo={self.redo}")
            if self.accept_changes:
                words.append("--accept-changes")
            trials.append(Trial(self.path / name, words, plan))
        return trials

    def _check(self) -> None:
        """Every value must be valid and change something, and every file must be there."""
        check_run_name(self.path.name)
        paths = [axis.path for axis in self.axes]
        if self.seeds:
            paths.append("seed")
        if not paths:
            raise UserError("there is nothing to sweep. Give --vary PATH=A,B or --seeds 0,1,2.")
        if repeated := [path for path in paths if paths.count(path) > 1]:
            raise UserError(f"{repeated[0]} is varied twice. Give all its values at once.")
        for device in self.devices:
            if device is not None:
                choose_device(device)
        self._check_values()

    def _check_values(self) -> None:
        first = {axis.path: axis.values[0] for axis in self.axes}
        alternatives = {
            f"--vary {axis.path}": [self.trials(first | {axis.path: v})[0] for v in axis.values]
            for axis in self.axes
        } | {"--seeds": self.trials(first)}
        for option, trials in alternatives.items():
            plans = [trial.plan for trial in trials]
            for plan in plans:
                for key in plan.given_data:
                    Datasets(plan.data, 0).files(key)
            if plans[1:] and all(
                sharing.signatures(p) == sharing.signatures(plans[0]) for p in plans
            ):
                raise UserError("its values all give the same run. Correct it.", option)
        if not (trial := alternatives["--seeds"][0]).path.exists():
            with quiet():  # some keys, such as those of model.config, only the model knows
                check(trial.plan, 0)

    @contextmanager
    def _opened(self) -> Iterator[dict[str, Any]]:
        file = self.path / "sweep.json"
        if not file.exists() and any(self.path.glob("[!.]*")):
            raise UserError(
                f"{self.path} holds other files, and is no sweep. Choose another --name."
            )
        with Signals().installed(), exclusive_lock(self.path):
            if not file.exists():
                storage.write_json(file, {"format_version": FORMAT_VERSION})
            check_format(self.path, record := storage.read_json(file))
            yield record

    def _run(self, trials: Sequence[Trial]) -> None:
        new = {trial.path: trial for trial in trials if trial.path not in self.runs}
        self.runs += new
        pending = [trial for trial in new.values() if self.redo or self._has_work(trial)]
        log.info("Trials: %d to run, %d already finished.", len(pending), len(new) - len(pending))
        self.failed += [trial.path for trial in run_trials(pending, self.devices)]

    def _has_work(self, trial: Trial) -> bool:
        """Refuses one of other inputs now, before any trial is run beside it on the new ones."""
        try:
            run = Run(trial.path)
            same = stands_for(run.config | {"device": None}, trial.plan.config | {"device": None})
            status = run.info.get("status")
        except UserError:
            return True
        if not same or status == "failed":  # its own `fw train` decides whether it can go on
            return True
        changes = inputs.changed_inputs(run.stages(), trial.plan)
        if not self.accept_changes:
            inputs.refuse(changes)
        return status != "finished" or bool(changes)

    def _score(self, path: Path, metric: str) -> float | None:
        if path in self.failed:
            return None
        stages = Run(path).results.items()
        scores = {n: v for id_, own in stages for k, v in own.items() for n in (k, f"{id_}:{k}")}
        if metric not in scores:
            raise UserError(f'no stage reports "{metric}". {suggest(metric, scores)}', "--metric")
        return None if scores[metric] is None else float(scores[metric])
