"""95% intervals for the difference between two rows' scores."""

import math
from collections.abc import Hashable, Mapping, Sequence
from statistics import fmean, variance
from typing import Any

import numpy as np

from fw.core.scores.example_scores import FORMULAS

Interval = tuple[float, float]
BySeed = Mapping[Hashable, float]
ExampleScores = Mapping[str, Any]
"""One score's entry in a file of example scores."""

_RESAMPLES = 2000


def are_paired(ours: BySeed, baseline: BySeed) -> bool:
    return ours.keys() == baseline.keys()


def over_seeds(ours: BySeed, baseline: BySeed) -> Interval | None:
    """Student's interval of the differences if the seeds are the same, and otherwise Welch's."""
    from scipy import stats

    if min(len(ours), len(baseline)) < 2:
        return None
    first, second = list(ours.values()), list(baseline.values())
    difference = fmean(first) - fmean(second)
    if are_paired(ours, baseline):
        changes = [ours[seed] - baseline[seed] for seed in ours]
        error, freedom = math.sqrt(variance(changes) / len(changes)), len(changes) - 1.0
    else:
        # By the formula, since scipy's own tests fail on a row whose runs all score the same.
        parts = [(variance(each) / len(each), len(each)) for each in (first, second)]
        error = math.sqrt(sum(part for part, _ in parts))
        freedom = error**4 / sum(part**2 / (count - 1) for part, count in parts) if error else 1
    margin = float(stats.t.ppf(0.975, freedom)) * error
    return difference - margin, difference + margin


def have_same_examples(runs: Sequence[ExampleScores]) -> bool:
    return any(
        len({(each[key], len(_by_prompt(each))) for each in runs}) == 1
        for key in ("by_prompt", "by_origin")
    )


def over_examples(
    ours: Sequence[ExampleScores], baseline: Sequence[ExampleScores]
) -> Interval | None:
    """A paired percentile bootstrap. Each resample scores every run on the same prompts."""
    from scipy import stats

    sides = [[(FORMULAS[e["formula"]], _by_prompt(e)) for e in side] for side in (ours, baseline)]
    if (count := len(sides[0][0][1])) < 2:
        return None

    def difference(chosen: np.ndarray) -> float:
        places = chosen.astype(int)
        first, second = (
            fmean(formula(rows[places].reshape(-1, rows.shape[-1])) for formula, rows in side)
            for side in sides
        )
        return first - second

    result = stats.bootstrap(
        (np.arange(count),),
        difference,
        n_resamples=_RESAMPLES,
        batch=50,
        vectorized=False,
        method="percentile",
        random_state=0,
    )
    return float(result.confidence_interval.low), float(result.confidence_interval.high)


def _by_prompt(scores: ExampleScores) -> np.ndarray:
    """[prompts, outputs, numbers]. The samples for one prompt are drawn together."""
    rows = np.asarray(scores["rows"], dtype=float)
    outputs = scores["outputs_per_prompt"]
    if len(rows) % outputs:  # the evaluator has already made one value of a prompt's samples
        outputs = 1
    return rows.reshape(-1, outputs, rows.shape[-1])
