"""A study is a file in experiments/results/. The folder of the same name has its runs' scores."""

import hashlib
import json
import math
import re
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any, Literal, Self

import attrs

from fw.config.jsonnet import evaluate_file
from fw.core.runs import storage

ROOT = Path(__file__).parents[2]
STUDIES = ROOT / "experiments" / "results"
TUNING_SEED = 100
"""None of the reported ones."""

Args = Mapping[str, Any]
Record = Mapping[str, Any]
"""What a score file holds."""


@attrs.frozen(kw_only=True)
class Arm:
    """A row of the table. Two rows with the same arguments show the same runs."""

    name: str
    args: Args
    """For the experiment, as --config-args."""
    tune: Mapping[str, Sequence[Any]] = attrs.field(factory=dict)
    """The values to try for further arguments."""
    against: str | None = None
    """The row that its difference is from."""
    scores: Mapping[str, str | None] = attrs.field(factory=dict)
    """Scores in the place of the study's, by their headings."""
    seeds: Sequence[int] | None = None
    """For a diagnostic, the only ones of the study's seeds to run."""

    def points(self) -> list[Args]:
        return [dict(zip(self.tune, each, strict=True)) for each in product(*self.tune.values())]


@attrs.frozen(kw_only=True)
class Tuning:
    args: Args
    """They switch the experiment to validation data, and may shorten it."""
    score: str
    mode: Literal["min", "max"]


@attrs.frozen(kw_only=True)
class Gate:
    """Bounds on a score of an `arm`'s first seed, or of a run with `args` before any tuning."""

    says: str
    score: str
    arm: str | None = None
    args: Args | None = None
    above: float = -math.inf
    below: float = math.inf

    def passes(self, record: Record) -> bool:
        value = record["scores"][self.score]
        return value is not None and self.above < value < self.below

    def verdict(self, record: Record) -> str:
        bounds = {"above": self.above, "below": self.below}
        wanted = " and ".join(f"{k} {v:g}" for k, v in bounds.items() if math.isfinite(v))
        value = record["scores"][self.score]
        found = "not finite" if value is None else f"{value:.3g}"
        outcome = "passed" if self.passes(record) else "failed"
        return f"{self.says} must be {wanted}, and is {found}: {outcome}."


@attrs.frozen
class Trial:
    """One run of a study's experiment."""

    name: str
    args: Args
    config: dict[str, Any]

    @property
    def digest(self) -> str:
        """A stored score counts for as long as the experiment evaluates to the same."""
        return hashlib.sha256(json.dumps(self.config, sort_keys=True).encode()).hexdigest()[:12]

    @property
    def run_name(self) -> str:
        return f"{self.name}-{self.digest}"


@attrs.frozen(kw_only=True)
class Study:
    file: Path
    title: str
    about: str
    finding: str | None
    """What the figures show, in two sentences."""
    experiment: Path
    seeds: Sequence[int]
    scores: Mapping[str, str]
    """As STAGE:SCORE, by their headings. The first has the differences and the figure."""
    arms: Sequence[Arm]
    tuning: Tuning | None = None
    gates: Sequence[Gate] = ()
    plugins: Sequence[Path] = ()
    """Files that register what the experiment needs."""
    bf16: bool = False
    """Whether to use it where the processor has instructions for it. Small models gain nothing."""
    start: Args | None = None
    """The arguments of a run that all seeds start from. The others get its folder as `start`."""
    _configs: dict[str, Any] = attrs.field(init=False, factory=dict)

    @classmethod
    def load(cls, file: Path) -> Self:
        given = evaluate_file(file)
        parts = {
            "experiment": (file.parent / given["experiment"]).resolve(),
            "plugins": [(file.parent / each).resolve() for each in given.get("plugins", [])],
            "scores": {each["heading"]: each["name"] for each in given["scores"]},
            "arms": [Arm(**each) for each in given["arms"]],
            "tuning": given.get("tuning") and Tuning(**given["tuning"]),
            "gates": [Gate(**each) for each in given.get("gates", [])],
        }
        return cls(file=file, **given | parts)

    @property
    def folder(self) -> Path:
        return self.file.with_suffix("")

    def arm(self, name: str) -> Arm:
        return {arm.name: arm for arm in self.arms}[name]

    def seeds_of(self, arm: Arm) -> Sequence[int]:
        return arm.seeds or self.seeds

    def columns(self, arm: Arm) -> list[str | None]:
        return [arm.scores.get(heading, name) for heading, name in self.scores.items()]

    def trial(self, name: str, args: Args, seed: int) -> Trial:
        if start := self.start_trial():  # by its digest, so that a new one outdates every score
            args = {**args, "start": start.run_name}
        return self._evaluated(name, args, seed)

    def start_trial(self) -> Trial | None:
        return None if self.start is None else self._evaluated("start", self.start, TUNING_SEED)

    def _evaluated(self, name: str, args: Args, seed: int) -> Trial:
        if (code := json.dumps(args)) not in self._configs:
            self._configs[code] = evaluate_file(self.experiment, code)
        config = self._configs[code] | {"seed": seed}
        return Trial(re.sub(r"[^\w=.-]+", "_", name), args, config)

    def tuning_trials(self, arm: Arm) -> list[Trial]:
        if not (arm.tune and self.tuning):
            return []
        trials = []
        for point in arm.points():
            name = "-".join(["tuning", arm.name, *(f"{k}={v}" for k, v in point.items())])
            trials.append(self.trial(name, {**arm.args, **point, **self.tuning.args}, TUNING_SEED))
        return trials

    def chosen(self, arm: Arm) -> Args | None:
        """The best point of its grid, once all have been tried."""
        if not (arm.tune and self.tuning):
            return {}
        values = self.tuning_scores(arm)
        if None in values:
            return None
        best = {"min": min, "max": max}[self.tuning.mode]
        return arm.points()[values.index(best(values))]

    def tuning_scores(self, arm: Arm) -> list[Any]:
        """For each point of its grid. One that has not been tried has None."""
        records = map(self.stored, self.tuning_trials(arm))
        return [each and self.tuning and each["scores"][self.tuning.score] for each in records]

    def arm_trial(self, arm: Arm, seed: int) -> Trial | None:
        """None until the arm has been tuned, and for a seed that it leaves out."""
        if seed not in self.seeds_of(arm) or (point := self.chosen(arm)) is None:
            return None
        return self.trial(f"{arm.name}-seed{seed}", {**arm.args, **point}, seed)

    def gate_trial(self, gate: Gate) -> Trial | None:
        if gate.arm:
            return self.arm_trial(self.arm(gate.arm), self.seeds[0])
        return self.trial(f"gate{self.gates.index(gate)}", gate.args or {}, TUNING_SEED)

    def trials(self) -> list[Trial | None]:
        return [
            self.start_trial(),
            *map(self.gate_trial, self.gates),
            *(trial for arm in self.arms for trial in self.tuning_trials(arm)),
            *(self.arm_trial(arm, seed) for arm in self.arms for seed in self.seeds),
        ]

    def stored(self, trial: Trial | None) -> Record | None:
        if trial is None:
            return None
        records = (storage.read_json(file) for file in sorted(self.folder.glob("*.json")))
        return next((each for each in records if each["digest"] == trial.digest), None)
