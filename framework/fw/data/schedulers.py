"""Choosing each step's examples, and splitting them into micro-batches."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import attrs
import numpy as np

from fw.config import register
from fw.core import Batch, Example, Runtime, derive_seed


@attrs.define(kw_only=True)
class Feed:
    """What a data scheduler is given: the examples, and the way to split what it chooses."""

    examples: Sequence[Example]
    batch_size: int
    seed: int = 0
    micro_batch_size: int | None = None
    weight: Callable[[Example], float] = lambda example: len(example.target)
    runtime: Runtime = attrs.field(factory=Runtime)
    tokens: int = attrs.field(default=0, init=False)
    """How many tokens it has handed out, to all ranks, since it was made."""

    def random(self, *keys: int | str) -> np.random.Generator:
        """A generator that depends on the seed and `keys` alone."""
        return np.random.default_rng(derive_seed(self.seed, *keys))

    def split(self, examples: Sequence[Example]) -> list[Batch]:
        """This rank's micro-batches. Weighted by their shares, they give the loss of the whole.

        Every rank gets the same number, so that none waits for ever. A rank that has run out of
        examples repeats one, with a share of zero.
        """
        self.tokens += sum(map(len, examples))
        ranks, total = self.runtime.ranks, sum(map(self.weight, examples))
        longest = math.ceil(len(examples) / ranks.size)
        own, size = self._own_part(examples), self.micro_batch_size or longest
        parts = [own[start : start + size] for start in range(0, longest, size)]
        return [
            Batch(
                part or examples[:1],
                self.runtime.device,
                ranks.size * sum(map(self.weight, part)) / total,
            )
            for part in parts
        ]

    def _own_part(self, examples: Sequence[Example]) -> Sequence[Example]:
        """Dealt out by length, to and fro, so that the ranks have about as much to do."""
        rank, size = self.runtime.ranks.rank, self.runtime.ranks.size
        by_length = sorted(range(len(examples)), key=lambda row: -len(examples[row]))
        turns = (rank, 2 * size - 1 - rank)
        rows = [row for place, row in enumerate(by_length) if place % (2 * size) in turns]
        return [examples[row] for row in sorted(rows)]


class Cursor:
    """A base for data schedulers: write `at`, and the position is all the state there is."""

    def __init__(self, feed: Feed) -> None:
        self.feed = feed
        self.position = 0

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.feed.examples) / self.feed.batch_size)

    def at(self, position: int) -> Any:
        raise NotImplementedError

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        self.position += 1
        return self.at(self.position - 1)

    def state_dict(self) -> dict[str, int]:
        return {"position": self.position}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.position = state["position"]


@register("data_scheduler", "sequential")
class Sequential(Cursor):
    """The examples in their own order, again and again. An epoch's last batch may be short."""

    def order(self, epoch: int) -> Sequence[int] | np.ndarray:
        return range(len(self.feed.examples))

    def at(self, position: int) -> list[Batch]:
        epoch, index = divmod(position, self.steps_per_epoch)
        size = self.feed.batch_size
        chosen = self.order(epoch)[index * size : (index + 1) * size]
        return self.feed.split([self.feed.examples[row] for row in chosen])


@register("data_scheduler", "shuffle")
class Shuffle(Sequential):
    """Every example once an epoch, in a new order each time. The last batch may be short."""

    _orders: dict[int, np.ndarray] | None = None

    def order(self, epoch: int) -> np.ndarray:
        if self._orders is None or epoch not in self._orders:
            self._orders = {epoch: self.feed.random(epoch).permutation(len(self.feed.examples))}
        return self._orders[epoch]
