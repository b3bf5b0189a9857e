"""Shuffling more rows than the memory holds."""

import json
import tempfile
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

_IN_MEMORY_BYTES = 2**26


def shuffled(rows: Iterable[Sequence[Any]], seed: int, chosen: slice) -> Iterator[list[Any]]:
    """The `chosen` part of an order that depends only on the seed and the number of rows."""
    with tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES) as file:
        ends = array("q", [0])
        for row in rows:
            ends.append(ends[-1] + file.write(json.dumps(row).encode()))
        for number in np.random.default_rng(seed).permutation(len(ends) - 1)[chosen]:
            file.seek(ends[number])
            yield json.loads(file.read(ends[number + 1] - ends[number]))
