"""Metric records: averaging them between reports, and the file that holds them."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from fw.core import storage


class Averages:
    """Means since the last report. Values stay on their device until they are asked for."""

    def __init__(self) -> None:
        self._values: dict[str, list[torch.Tensor | float]] = defaultdict(list)

    def add(self, values: Mapping[str, torch.Tensor | float]) -> None:
        for name, value in values.items():
            self._values[name].append(value.detach() if isinstance(value, torch.Tensor) else value)

    def latest(self, name: str) -> float:
        return float(self._values[name][-1])

    def pop(self) -> dict[str, float]:
        means = {name: sum(values) / len(values) for name, values in self.state_dict().items()}
        self._values.clear()
        return means

    def state_dict(self) -> dict[str, list[float]]:
        return {name: [float(value) for value in values] for name, values in self._values.items()}

    def load_state_dict(self, state: Mapping[str, list[float]]) -> None:
        self._values = defaultdict(list, {name: [*values] for name, values in state.items()})


class MetricsFile:
    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self) -> list[dict[str, Any]]:
        return [record for _, record in storage.read_journal(self.path)]

    def append(self, record: Mapping[str, Any]) -> None:
        storage.append_to_journal(self.path, record)

    def keep(self, counts: Mapping[str, int]) -> None:
        """Keep, untouched, just the first `counts[stage]` records of each stage."""
        seen: Counter[str] = Counter()
        kept = []
        for line, record in storage.read_journal(self.path):
            seen[record["stage"]] += 1
            if seen[record["stage"]] <= counts.get(record["stage"], 0):
                kept.append(line)
        storage.write_text(self.path, "".join(kept))
