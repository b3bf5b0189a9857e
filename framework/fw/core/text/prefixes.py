"""Token sequences that begin alike: their tree, and keeping them together when a batch is split."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import accumulate, chain, pairwise

import attrs

Rows = Sequence[Sequence[int]]

_LEAST_SAVING = 0.05
"""A smaller part of the tokens, such as a start token, does not repay the work of sharing."""


@attrs.define
class TokenCounts:
    given: int = 0
    run: int = 0
    """Those that the network computed, where a shared prefix counts once."""


_counts: ContextVar[TokenCounts | None] = ContextVar("token_counts", default=None)


@contextmanager
def counting_tokens(counts: TokenCounts) -> Iterator[None]:
    token = _counts.set(counts)
    try:
        yield
    finally:
        _counts.reset(token)


def count_tokens(given: int, run: int) -> None:
    if counts := _counts.get():
        counts.given += given
        counts.run += run


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens they begin with alike."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(first), len(second)))


@attrs.frozen
class PrefixTree:
    """A node is a distinct prefix. Each row owns the nodes after those that it borrows.

    Nodes are numbered row after row, so a row's own are consecutive.
    """

    rows: Rows
    borrowed: Sequence[int]
    """For each row, how many of its first tokens are nodes of another row."""
    paths: Sequence[Sequence[int]]
    """For each row, the node of each of its tokens."""

    @classmethod
    def unshared(cls, rows: Rows) -> "PrefixTree":
        bounds = pairwise(accumulate(map(len, rows), initial=0))
        return cls(rows, [0] * len(rows), [range(start, end) for start, end in bounds])

    @classmethod
    def of(cls, rows: Rows, merge_copies: bool = True) -> "PrefixTree":
        """Without `merge_copies`, a repeated row borrows nothing."""
        order = _sorted_rows(rows)
        borrowed = [0] * len(rows)
        for before, row in pairwise(order):
            if merge_copies or rows[before] != rows[row]:
                borrowed[row] = common_length(rows[before], rows[row])
        if sum(borrowed) < _LEAST_SAVING * sum(map(len, rows)):
            return cls.unshared(rows)
        sizes = [len(row) - count for row, count in zip(rows, borrowed, strict=True)]
        starts = list(accumulate(sizes, initial=0))
        paths: list[list[int]] = [[] for _ in rows]
        path: list[int] = []
        for row in order:
            path = paths[row] = [*path[: borrowed[row]], *range(starts[row], starts[row + 1])]
        return cls(rows, borrowed, paths)

    @property
    def is_shared(self) -> bool:
        return any(self.borrowed)

    def tokens(self) -> list[int]:
        """The last token of each node."""
        own = (row[count:] for row, count in zip(self.rows, self.borrowed, strict=True))
        return list(chain.from_iterable(own))


def keep_together(rows: Rows, parts: list[list[int]], size: int) -> list[list[int]]:
    """As many parts as those given, of at most `size` row numbers, that share more prefixes.

    The given parts are returned if others would save little.
    """
    numbers = list(chain.from_iterable(parts))
    regrouped: list[list[int]] = [[] for _ in parts]
    for cluster in sorted(_clusters([rows[n] for n in numbers], size), key=len, reverse=True):
        while cluster:
            emptiest = min(regrouped, key=len)
            room = size - len(emptiest)
            emptiest += [numbers[place] for place in cluster[:room]]
            cluster = cluster[room:]
    before, after = (
        sum(_node_count([rows[n] for n in part]) for part in split) for split in (parts, regrouped)
    )
    return list(map(sorted, regrouped)) if after < (1 - _LEAST_SAVING) * before else parts


def _sorted_rows(rows: Rows) -> list[int]:
    """In this order, each row shares the most with one of its two neighbours."""
    return sorted(range(len(rows)), key=lambda row: tuple(rows[row]))


def _node_count(rows: Rows) -> int:
    ordered = [rows[row] for row in _sorted_rows(rows)]
    return sum(map(len, rows)) - sum(common_length(a, b) for a, b in pairwise(ordered))


def _clusters(rows: Rows, size: int) -> list[list[int]]:
    """Joins neighbours, from the longest common prefix down, while they fit into one part."""
    order = _sorted_rows(rows)
    links = {pair: common_length(rows[pair[0]], rows[pair[1]]) for pair in pairwise(order)}
    cluster_of = {row: [row] for row in order}
    for first, second in sorted(filter(links.get, links), key=links.__getitem__, reverse=True):
        if len(joined := cluster_of[first] + cluster_of[second]) <= size:
            cluster_of.update(dict.fromkeys(joined, joined))
    return [cluster for row, cluster in cluster_of.items() if row == cluster[0]]
