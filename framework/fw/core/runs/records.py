"""The file that holds a run's metric records."""

import logging
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fw.core.runs import storage

log = logging.getLogger(__name__)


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
        return storage.read_records(self.path, ["stage", "step"])
