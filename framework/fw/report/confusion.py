"""Confusion matrices, from the predictions that a classifier's evaluations have saved."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import attrs

_MAX_CLASSES, _MISTAKES = 100, 10


@attrs.frozen
class Confusion:
    counts: Counter[tuple[str, str]]
    """By the true class and the predicted one."""

    @classmethod
    def read(cls, file: Path) -> "Confusion":
        return cls(Counter(_pairs(file)))

    @property
    def mistakes(self) -> list[tuple[tuple[str, str], int]]:
        """The commonest."""
        wrong = Counter({pair: count for pair, count in self.counts.items() if len(set(pair)) > 1})
        return wrong.most_common(_MISTAKES)

    @property
    def all_classes(self) -> list[str]:
        return sorted({name for pair in self.counts for name in pair})

    @property
    def classes(self) -> list[str]:
        """If there are too many to show, those with the most mistakes."""
        wrong = Counter[str]()
        for (true, predicted), count in self.counts.items():
            wrong[true] += count if true != predicted else 0
        return sorted(sorted(self.all_classes, key=lambda name: -wrong[name])[:_MAX_CLASSES])

    def row(self, true: str) -> list[tuple[str, int, float]]:
        """Each predicted class, with its count and its part of the true class's examples."""
        total = sum(count for (name, _), count in self.counts.items() if name == true) or 1
        return [(n, self.counts[true, n], self.counts[true, n] / total) for n in self.classes]


def _pairs(file: Path) -> Iterator[tuple[str, str]]:
    with file.open(encoding="utf-8", errors="replace") as lines:
        for line in lines:
            try:
                row = json.loads(line)
                true, predicted = row["reference"], row["output"]
            except (ValueError, KeyError, TypeError):  # another evaluator's file, or a damaged one
                return
            if isinstance(true, str):
                yield true, str(predicted)
            elif isinstance(true, list) and isinstance(predicted, list):
                yield from zip(map(str, true), map(str, predicted), strict=False)
