"""Averaging each step's values between two reports."""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch

from fw.core.runtime.ranks import Ranks


def finite_mean(values: Sequence[float]) -> float:
    """A skipped update must not wipe out the report of the steps around it."""
    finite = [value for value in values if math.isfinite(value)]
    return sum(finite) / len(finite) if finite else math.nan


class Averages:
    """Each step's values since the last report. They stay on their device until asked for."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._values: dict[str, list[torch.Tensor | float]] = defaultdict(list)

    def add(self, values: Mapping[str, torch.Tensor | float]) -> None:
        for name, value in values.items():
            self._values[name].append(value)

    def own(self, name: str) -> list[float]:
        """This rank's."""
        return [float(value) for value in self._values.get(name, ())]

    def pop(self) -> dict[str, list[float]]:
        values = self.state_dict()
        self._values.clear()
        return values

    def state_dict(self) -> dict[str, list[float]]:
        """Averaged over the ranks, exactly, so that doing it again on a resume changes no bit."""
        own = {name: self.own(name) for name in self._values}
        everyone = self._ranks.gather(own)
        if any(each.keys() != own.keys() for each in everyone):
            raise RuntimeError("the algorithm must return the same names on every rank")
        return {
            name: list(map(statistics.mean, zip(*(each[name] for each in everyone), strict=True)))
            for name in own
        }

    def load_state_dict(self, state: Mapping[str, list[float]]) -> None:
        self._values = defaultdict(list, {name: [*values] for name, values in state.items()})
