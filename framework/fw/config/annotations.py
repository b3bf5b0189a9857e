"""Annotations that tell construction more than a plain type can."""

import math
from pathlib import Path
from typing import Annotated, NewType

import attrs


@attrs.frozen
class Range:
    """Bounds for a number, as in `Annotated[float, Range(0, 1)]`."""

    low: float
    high: float = math.inf
    open_low: bool = False
    open_high: bool = False

    def __contains__(self, value: float) -> bool:
        above = value > self.low if self.open_low else value >= self.low
        return above and (value < self.high if self.open_high else value <= self.high)

    def __str__(self) -> str:
        low = f"{'above' if self.open_low else 'at least'} {self.low:g}"
        if self.high == math.inf:
            return low
        return f"{low} and {'below' if self.open_high else 'at most'} {self.high:g}"


Count = Annotated[int, Range(1)]
Natural = Annotated[int, Range(0)]
Positive = Annotated[float, Range(0, open_low=True)]
NonNegative = Annotated[float, Range(0)]
Fraction = Annotated[float, Range(0, 1, open_high=True)]

DataKey = NewType("DataKey", str)
"""A key under `data`. It is checked with the rest of the experiment, before anything runs."""

HubName = NewType("HubName", str)
"""A name on a hub, or a local folder, which is looked for like any relative path."""

Secret = NewType("Secret", str)
"""A key or password. It is hidden in a run's files and in messages, whatever its name."""

PathPattern = NewType("PathPattern", Path)
"""A file, a folder or a glob, which is looked for like any relative path."""

RunFolder = NewType("RunFolder", Path)
"""A run's folder. If left at `THIS_RUN`, a `stage` argument beside it names an earlier stage."""

THIS_RUN = RunFolder(Path("<this run>"))
