"""Long sequences in segments, for a model that carries a memory from one to the next."""

import heapq
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import attrs

from fw.config import Count, Natural, UserError, register
from fw.core import Batch, Carried, Example
from fw.core.examples import Tokens
from fw.data.schedulers.feed import Feed

log = logging.getLogger(__name__)


class _Visit(NamedTuple):
    """A row's walk through one example."""

    row: int
    example: int
    offset: int
    begin: int
    end: int
    """The step of the epoch after its last."""


@register("data_scheduler", "streams")
class Streams:
    """Each row of a batch walks through one example, `length` targets a step, then the next.

    A model with a memory keeps `memory` (default: `length`) tokens of a row's present example.
    The examples are shuffled anew when every row has run out. With `random_offset`, a row skips up
    to `length` - 1 tokens of each, so that the segments differ between epochs.

    Args:
        length: The number of tokens that each row advances by in a step.
        memory: How many earlier tokens a model with a memory keeps. By default it is `length`.
        random_offset: Whether to skip a random few of each example's first tokens, so that epochs
            differ.
    """

    def __init__(
        self,
        feed: Feed,
        length: Count = 128,
        memory: Natural | None = None,
        random_offset: bool = False,
    ) -> None:
        self.feed, self.length = feed, length
        self.memory = length if memory is None else memory
        self.random_offset = random_offset
        self._sizes = []
        for example in feed.examples:
            if len(example.prompt) > 1 or example.between:
                raise UserError("streams score every token, so the examples must have no prompts.")
            self._sizes.append(len(example.target))
        if len(self._sizes) < feed.batch_size:
            log.warning(
                "There are %d sequences for %d streams, so the batches are that much smaller.",
                len(self._sizes),
                feed.batch_size,
            )
        self._carried: dict[int, Carried] = {}
        self._tokens: dict[int, tuple[Example, Tokens]] = {}
        self._enter(0)
        self.steps_per_epoch = self._steps
        """Of the first epoch. Later ones differ a little, with the order."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> list[Batch]:
        if self._step == self._steps:
            self._enter(self._epoch + 1)
        visits = sorted(each for each in self._visits if each.begin <= self._step < each.end)
        self._tokens = {each.example: self._tokens_of(each.example) for each in visits}
        self._carried = {
            each.row: Carried(
                self.memory, self._carried[each.row].after if self._step > each.begin else {}
            )
            for each in visits
        }
        segments = list(map(self._segment, visits))
        self._step += 1
        # A row stays on one rank, where its memory is.
        return self.feed.split(segments, [self._owner(each.row) for each in visits])

    def state_dict(self) -> dict[str, Any]:
        ranks = self.feed.runtime.ranks
        own = {
            str(row): {name: tensor.cpu().clone() for name, tensor in carried.after.items()}
            for row, carried in self._carried.items()
            if self._owner(row) == ranks.rank
        }
        memories = {row: memory for each in ranks.gather(own) for row, memory in each.items()}
        return {"epoch": self._epoch, "step": self._step, "memories": memories}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._enter(state["epoch"])
        self._step, device = state["step"], self.feed.runtime.device
        self._carried = {
            int(row): Carried(self.memory, after={k: v.to(device) for k, v in memory.items()})
            for row, memory in state["memories"].items()
        }

    def _owner(self, row: int) -> int:
        return row % self.feed.runtime.ranks.size

    def _enter(self, epoch: int) -> None:
        random = self.feed.random(epoch)
        free = [(0, row) for row in range(self.feed.batch_size)]
        self._visits = []
        for example in random.permutation(len(self._sizes)).tolist():
            size, (begin, row) = self._sizes[example], heapq.heappop(free)
            offset = int(random.integers(min(size, self.length))) if self.random_offset else 0
            end = begin - (offset - size) // self.length
            self._visits.append(_Visit(row, example, offset, begin, end))
            heapq.heappush(free, (end, row))
        self._epoch, self._step, self._steps = epoch, 0, max(free)[0]

    def _tokens_of(self, index: int) -> tuple[Example, Tokens]:
        """Kept while a row is in it, since a data set may make its examples on demand."""
        if index in self._tokens:
            return self._tokens[index]
        example = self.feed.examples[index]
        return example, example.tokens

    def _segment(self, visit: _Visit) -> Example:
        example, tokens = self._tokens[visit.example]
        start = visit.offset + (self._step - visit.begin) * self.length
        return attrs.evolve(
            example,
            prompt=tokens[start : start + 1],
            target=tokens[start + 1 : start + 1 + self.length],
            carried=self._carried[visit.row],
        )
