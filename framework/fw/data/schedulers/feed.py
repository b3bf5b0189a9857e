"""Choosing each step's examples, and splitting them into micro-batches."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate, chain, pairwise, starmap
from typing import Any, Self, TypeVar

import attrs
import numpy as np
from torch.profiler import record_function

from fw.config import UserError, register
from fw.core import Batch, Example, Model, Runtime, derive_seed
from fw.core.model import adds_noise
from fw.core.text.prefixes import keep_together
from fw.data.datasets.token_files import Windows
from fw.data.row_names import full_name
from fw.data.schedulers.permutations import Permutation

Item = TypeVar("Item")


class NothingLeft(Exception):
    """Every row of a step is left out, so the step makes no update."""


def micro_batches(items: Sequence[Item], size: int | None) -> list[Sequence[Item]]:
    """Consecutive slices of `size` items, of which the last may be short. None gives one slice."""
    size = size or max(len(items), 1)
    return [items[start : start + size] for start in range(0, len(items), size)]


@attrs.define(kw_only=True)
class Feed:
    """What a data scheduler is given: the examples, and the way to split what it chooses."""

    examples: Sequence[Example]
    batch_size: int
    key: str = "train"
    """The name of the examples under `data`."""
    read: Callable[[str], Sequence[Example]] = dict[str, Sequence[Example]]().__getitem__
    """Gives any other data set, by its key."""
    seed: int = 0
    micro_batch_size: int | None = None
    episodes_per_step: int = 1
    weight: Callable[[Example], float] = lambda example: example.scored
    is_joint: bool = False
    """Whether the loss compares a batch's examples, so that a batch of one would mean nothing."""
    runtime: Runtime = attrs.field(factory=Runtime)
    model: Model | None = None
    """The one that trains. If it adds noise to its examples, as by masking, `draw` has it do so."""
    step: Callable[[], int] = lambda: 0
    _draws: tuple[int, int] = attrs.field(default=(-1, 0), init=False)
    """The step of the last draw, and its number within that step."""
    tokens: int = attrs.field(default=0, init=False)
    """How many tokens it has handed out, to all ranks, since it was made."""
    drawn: list[Example] | None = None
    """What it has handed out, if someone collects that."""
    left_out: frozenset[str] = frozenset()
    """The full names of rows that it takes out of what a scheduler chooses."""
    met: set[str] = attrs.field(factory=set)
    """Those of them that it has been asked about."""

    def leaves_out(self, example: Example) -> bool:
        """Whether the trainer's `without` names its row."""
        if is_out := bool(self.left_out) and full_name(example) in self.left_out:
            self.met.add(full_name(example))
        return is_out

    def random(self, *keys: int | str) -> np.random.Generator:
        """A generator that depends on the seed and `keys` alone."""
        return np.random.default_rng(derive_seed(self.seed, *keys))

    def draw(self, examples: Sequence[Example]) -> Sequence[Example]:
        """Counts their tokens, and adds the model's noise. All ranks must draw the same ones.

        Rows that are left out are not returned.
        """
        kept = self._kept(examples, examples)
        self.tokens += sum(sum(map(len, each.variants.values())) or len(each) for each in kept)
        if self.drawn is not None:
            self.drawn += kept
        if self.model is None or not adds_noise(self.model):
            return kept
        step, (last, number) = self.step(), self._draws
        self._draws = step, number + 1 if step == last else 0
        random = self.random("noise", *self._draws)
        # Those that are left out draw too, so that the others get the noise that they would have.
        return self._kept([self.model.with_noise(each, random) for each in examples], examples)

    def _kept(self, items: Sequence[Item], examples: Sequence[Example]) -> Sequence[Item]:
        """Of one item for each example."""
        if not self.left_out:
            return items
        pairs = zip(items, examples, strict=True)
        return [item for item, example in pairs if not self.leaves_out(example)]

    def _draw_some(self, examples: Sequence[Example]) -> Sequence[Example]:
        drawn = self.draw(examples)
        if examples and not drawn:
            raise NothingLeft
        return drawn

    def split(
        self, examples: Sequence[Example], owners: Sequence[int] | None = None
    ) -> list[Batch]:
        """This rank's micro-batches. Weighted by their shares, they give the loss of the whole.

        Every rank gets the same number, so that none waits for ever. A rank that has run out of
        examples repeats one, with a share of zero. `owners` fixes each example's rank.
        """
        with record_function("batching"):
            owners = owners and self._kept(owners, examples)
            examples, ranks = self._draw_some(examples), self.runtime.ranks
            if owners is None:
                own, longest = self._own_rows(examples), math.ceil(len(examples) / ranks.size)
            else:
                pairs = zip(range(len(examples)), owners, strict=True)
                own = [row for row, rank in pairs if rank == ranks.rank]
                longest = max(Counter(owners).values())
            return self._batches(examples, own, longest)

    def split_own(self, examples: Sequence[Example]) -> list[Batch]:
        """As `split`, where each rank has made examples of its own."""
        ranks = self.runtime.ranks
        parts = ranks.gather(list(examples))
        parts[ranks.rank] = list(examples)  # the very ones, and no copies
        if not any(parts):
            raise UserError("there are no examples to split.")
        first = sum(map(len, parts[: ranks.rank]))
        own = range(first, first + len(examples))
        return self._batches(list(chain(*parts)), own, max(map(len, parts)))

    def split_rows(self, rows: Sequence[Sequence[Example]]) -> list[Batch]:
        """As `split`, where the examples of a row stay together, and sizes count rows."""
        ranks, whole = self.runtime.ranks, self._draw_some(list(chain(*rows)))
        rows = [kept for row in rows if (kept := self._kept(row, row))]
        spans = list(starmap(range, pairwise(accumulate(map(len, rows), initial=0))))
        longest = math.ceil(len(rows) / ranks.size)
        size = self.micro_batch_size or longest
        parts = [list(chain(*own)) for own in micro_batches(spans[ranks.rank :: ranks.size], size)]
        return self._with_shares(whole, parts, math.ceil(longest / size))

    def _batches(self, whole: Sequence[Example], own: Sequence[int], longest: int) -> list[Batch]:
        """`own` are this rank's rows, and no rank has more than `longest`."""
        size = self.micro_batch_size or longest
        if len(own) > size and self.model and self.model.pads:
            own = sorted(own, key=lambda row: -len(whole[row]))
        parts = self._together(whole, list(map(list, micro_batches(own, size))), size)
        return self._with_shares(whole, parts, math.ceil(longest / size))

    def _with_shares(
        self, whole: Sequence[Example], parts: list[list[int]], passes: int
    ) -> list[Batch]:
        parts += [[] for _ in range(passes - len(parts))]
        weights = list(map(self.weight, whole))
        # Gradients are averaged over the ranks, as DDP does, so a penalty on each counts once.
        rank_count, total = self.runtime.ranks.size, sum(weights) or 1
        return [
            Batch(
                [whole[row] for row in rows or [0]],
                self.runtime.device,
                rank_count * sum(weights[row] for row in rows) / total,
                whole,
                rows=rows or [0],
                is_filler=not rows,
            )
            for rows in parts
        ]

    def _own_rows(self, examples: Sequence[Example]) -> list[int]:
        """Dealt out by length, to and fro, so that the ranks have about as much to do."""
        ranks = self.runtime.ranks
        by_length = sorted(range(len(examples)), key=lambda row: -len(examples[row]))
        parts: list[list[int]] = [[] for _ in range(ranks.size)]
        for place, row in enumerate(by_length):
            turn = place % (2 * ranks.size)
            parts[min(turn, 2 * ranks.size - 1 - turn)].append(row)
        return sorted(self._together(examples, parts, max(map(len, parts)))[ranks.rank])

    def _together(
        self, examples: Sequence[Example], parts: list[list[int]], size: int
    ) -> list[list[int]]:
        """With examples that begin alike in one part, if the model saves work by that."""
        if len(parts) < 2 or size < 2 or not (self.model and self.model.shares_prefixes):
            return parts
        return keep_together([each.tokens for each in examples], parts, size)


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


class Stream:
    """Row numbers in batches, shuffled anew for each epoch. An epoch's last batch may be short."""

    def __init__(
        self, feed: Feed, rows: Sequence[int], size: int, *keys: str, drop_last: bool = False
    ) -> None:
        drop_last |= feed.is_joint and len(rows) > size and len(rows) % size == 1
        self.batches_per_epoch = len(rows) // size if drop_last else math.ceil(len(rows) / size)
        self._size = size
        # A count gives the same order as its range, without making each number an object.
        is_all = isinstance(rows, range) and rows == range(len(rows))
        shuffled: Any = len(rows) if is_all else rows
        is_mapped = is_all and isinstance(feed.examples, Windows)

        def order(epoch: int) -> Any:
            random = feed.random(*keys, epoch)
            return Permutation(len(rows), random) if is_mapped else random.permutation(shuffled)

        self._order = lru_cache(1)(order)

    def batch(self, number: int) -> list[int]:
        epoch, index = divmod(number, self.batches_per_epoch)
        return list(self._order(epoch)[index * self._size : (index + 1) * self._size].tolist())


@register("data_scheduler", "sequential")
class Sequential(Cursor):
    """The examples in their own order, again and again. An epoch's last batch may be short."""

    def at(self, position: int) -> list[Batch]:
        start = position % self.steps_per_epoch * self.feed.batch_size
        return self.feed.split(self.feed.examples[start : start + self.feed.batch_size])


@register("data_scheduler", "shuffle")
class Shuffle(Cursor):
    """Every example once an epoch, in a new order each time. The last batch may be short."""

    def __init__(self, feed: Feed) -> None:
        super().__init__(feed)
        self._stream = Stream(feed, range(len(feed.examples)), feed.batch_size)

    @property
    def steps_per_epoch(self) -> int:
        return self._stream.batches_per_epoch

    def at(self, position: int) -> list[Batch]:
        return self.feed.split([self.feed.examples[row] for row in self._stream.batch(position)])
