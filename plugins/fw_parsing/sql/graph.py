"""What the encoder is given: the nodes' pieces, the keys and the links, as a prompt's tokens."""

from collections.abc import Sequence
from itertools import accumulate, chain, islice, pairwise
from typing import NamedTuple

from fw.core import Tokens
from fw_parsing.sql.grammar import Nodes

MARK = 2**24
"""A prompt's first token, which no action is."""


class Graph(NamedTuple):
    """The nodes are the question's words, the columns and the tables, in that order."""

    counts: Sequence[int]
    """Of the words, the columns and the tables."""
    piece_counts: Sequence[int]
    """For each node."""
    pieces: Sequence[int]
    column_tables: Sequence[int]
    """For each column, its table's number among the tables."""
    column_types: Sequence[int]
    primary_keys: Sequence[int]
    """Numbers among the columns."""
    foreign_keys: Sequence[int]
    """Pairs of such numbers, one after the other. The first refers to the second."""
    links: Sequence[int]
    """Triples of a word's node, a name's node, and their `Link`."""

    @property
    def nodes(self) -> Nodes:
        return Nodes.counted(*self.counts)

    def pieces_by_node(self) -> list[Sequence[int]]:
        return [self.pieces[a:b] for a, b in pairwise(accumulate(self.piece_counts, initial=0))]

    def as_tokens(self) -> Tokens:
        return (MARK, *chain.from_iterable((len(field), *field) for field in self))

    @classmethod
    def from_tokens(cls, tokens: Tokens) -> "Graph":
        rest = iter(tokens[1:])
        return cls(*(tuple(islice(rest, length)) for length in rest))
