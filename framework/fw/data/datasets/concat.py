"""Several data sets as one."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import attrs

from fw.config import located, register
from fw.core import Dataset, Example, Model
from fw.data.datasets.summary import combine, summarize


class _Chain(Sequence[Example]):
    """Leaves the parts that are on disk there."""

    def __init__(self, parts: Sequence[Sequence[Example]], model: Model) -> None:
        self._parts, self._starts = parts, [0, *accumulate(map(len, parts))]
        self.summary = combine([summarize(part, model) for part in parts])

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: Any) -> Any:
        rows = range(len(self))[index]
        if isinstance(rows, range):
            return [self[row] for row in rows]
        part = bisect_right(self._starts, rows) - 1
        return self._parts[part][rows - self._starts[part]]


@register("dataset", "concat")
@attrs.frozen
class Concat:
    """The examples of each of `parts` in turn."""

    parts: Sequence[Dataset]
    """The data sets, in the order in which their examples follow each other."""

    def examples(self, model: Model) -> Sequence[Example]:
        parts = []
        for number, part in enumerate(self.parts):
            with located(f".parts.{number}"):
                parts.append(part.examples(model))
        return _Chain(parts, model) if parts else []
