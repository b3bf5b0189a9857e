"""Metric records: averaging them between reports, and the file that holds them."""

import logging
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import torch

from fw.config import UserError
from fw.core.runs import storage
from fw.core.runtime.ranks import Ranks

log = logging.getLogger(__name__)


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
            self._values[name].append(value.detach() if isinstance(value, torch.Tensor) else value)

    def latest(self, name: str) -> float:
        return float(self._values[name][-1])

    def pop(self) -> dict[str, list[float]]:
        values = self.state_dict()
        self._values.clear()
        return values

    def state_dict(self) -> dict[str, list[float]]:
        """Averaged over the ranks, exactly, so that doing it again on a resume changes no bit."""
        own = {name: [float(value) for value in values] for name, values in self._values.items()}
        everyone = self._ranks.gather(own)
        if any(each.keys() != own.keys() for each in everyone):
            raise RuntimeError("the algorithm must return the same names on every rank")
        return {
            name: list(map(statistics.mean, zip(*(each[name] for each in everyone), strict=True)))
            for name in own
        }

    def load_state_dict(self, state: Mapping[str, list[float]]) -> None:
        self._values = defaultdict(list, {name: [*values] for name, values in state.items()})


class MetricsFile:
    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self) -> list[dict[str, Any]]:
        return [record for _, record in self._entries()]

    def append(self, record: Mapping[str, Any]) -> None:
        storage.append_to_journal(self.path, record)

    def keep(self, ends: Mapping[str, tuple[int, int]]) -> None:
        """Keep, untouched, each stage's records up to its step and its number of records."""
        seen: Counter[str] = Counter()
        kept = []
        for line, record in self._entries():
            step, count = ends.get(record["stage"], (0, 0))
            if record["step"] <= step and seen[record["stage"]] < count:
                seen[record["stage"]] += 1
                kept.append(line)
        if lost := sum(count for _, count in ends.values()) - len(kept):
            log.warning("%s has lost %d of its records. The weights are whole.", self.path, lost)
        storage.write_text(self.path, "".join(kept))

    def _entries(self) -> list[tuple[str, dict[str, Any]]]:
        entries = storage.read_journal(self.path)
        for number, (_, record) in enumerate(entries, 1):
            if not isinstance(record, dict) or not record.keys() >= {"stage", "step"}:
                raise UserError(f"{self.path}:{number} is no record of fw's. Remove that line.")
        return entries


Mode = Literal["min", "max"]


def cost_sign(metric: str, mode: Mode | None, advice: str = "add mode: 'max' or 'min'") -> int:
    """What to multiply a score by so that lower is better. Only a loss may leave `mode` out."""
    if mode is None and not metric.endswith(("loss", "perplexity")):
        raise UserError(f'say whether "{metric}" should rise or fall: {advice}.')
    return -1 if mode == "max" else 1
