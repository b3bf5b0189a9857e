"""Optuna's choice of the next points. All that it knows is told to it anew, so it resumes."""

from collections.abc import Sequence
from typing import Any

from fw.config import import_extra
from fw.sweep.axes import Axis, Point

_ATTEMPTS = 1000


def propose(
    axes: Sequence[Axis], history: Sequence[tuple[Point, float | None]], count: int
) -> list[Point]:
    """`history` has each earlier point's cost, or None if it failed.

    Returns only new points, and fewer than `count` if it finds no more.
    """
    optuna = import_extra("optuna", "sweep")
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    kinds = optuna.distributions

    def distribution(axis: Axis) -> Any:
        if not axis.is_range:  # by position, since a value may be an object
            return kinds.CategoricalDistribution(range(len(axis.values)))
        whole = all(isinstance(end, int) for end in axis.values)
        return (kinds.IntDistribution if whole else kinds.FloatDistribution)(
            *axis.values, log=axis.log
        )

    space = {axis.path: distribution(axis) for axis in axes}
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=len(history)))
    worst = max((cost for _, cost in history if cost is not None), default=0.0)
    for point, cost in history:
        known = {
            a.path: point[a.path] if a.is_range else a.values.index(point[a.path]) for a in axes
        }
        value = worst + 1 if cost is None else cost  # or it would try there again
        study.add_trial(optuna.trial.create_trial(params=known, distributions=space, value=value))

    def value_of(axis: Axis, drawn: Any) -> Any:
        if not axis.is_range or isinstance(drawn, int):
            return drawn if axis.is_range else axis.values[drawn]
        return min(max(float(f"{drawn:.4g}"), axis.values[0]), axis.values[1])  # a short name

    tried = [point for point, _ in history]
    points: list[Point] = []
    for attempt in range(_ATTEMPTS):
        if attempt == 2 * count:  # TPE keeps returning to the best point of a small space
            study.sampler = optuna.samplers.RandomSampler(seed=len(history))
        drawn = study.ask(space).params
        point = {axis.path: value_of(axis, drawn[axis.path]) for axis in axes}
        if point not in tried and point not in points:
            points.append(point)
        if len(points) == count:
            break
    return points
