"""Batches of the new task, each followed by one of an earlier task."""

from collections import defaultdict
from functools import lru_cache

from fw import Batch, UserError, register
from fw.data import Cursor, Feed, Stream


@register("data_scheduler", "alternate")
class Alternate(Cursor):
    """An epoch is one pass over the new examples. After each batch comes as large a replayed one.

    The replayed tasks take turns, in a new order each round. With none, it is like `shuffle`.
    """

    def __init__(self, feed: Feed) -> None:
        super().__init__(feed)
        pools = defaultdict(list)
        for row, example in enumerate(feed.examples):
            pools[example.task if example.extra.get("replayed") else None].append(row)
        if not (new := pools.pop(None, [])):
            raise UserError("every example is a replayed one. Concat them with the new task's.")
        self._new = Stream(feed, new, feed.batch_size, "new")
        self._shortfall = -len(new) % feed.batch_size
        self._pools = [Stream(feed, rows, 1, "replay", str(task)) for task, rows in pools.items()]
        self._order = lru_cache(None)(lambda n: feed.random("round", n).permutation(len(pools)))

    @property
    def steps_per_epoch(self) -> int:
        return self._new.batches_per_epoch * (2 if self._pools else 1)

    def at(self, position: int) -> list[Batch]:
        number, replaying = divmod(position, 2 if self._pools else 1)
        rows = self._new.batch(number)
        if replaying:
            pool, start = self._pools[self._turn(number)], self._taken_before(number)
            rows = [pool.batch(start + offset)[0] for offset in range(len(rows))]
        return self.feed.split([self.feed.examples[row] for row in rows])

    def _turn(self, number: int) -> int:
        round_, place = divmod(number, len(self._pools))
        return int(self._order(round_)[place])

    def _taken_before(self, number: int) -> int:
        """From the pool whose turn it is: a batch a round, less the epochs' short last ones."""
        epoch = self._new.batches_per_epoch
        short = sum(
            self._turn(end) == self._turn(number) for end in range(epoch - 1, number, epoch)
        )
        return number // len(self._pools) * self.feed.batch_size - short * self._shortfall
