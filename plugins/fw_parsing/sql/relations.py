"""The type of relation between each ordered pair of nodes."""

import numpy as np

from fw_parsing.sql.graph import Graph
from fw_parsing.sql.linking import Link

_MAX_DISTANCE = 2
_KEYS = ("default", "refers to", "is referred to by", "both", "itself")
_MEMBERSHIPS = ("default", "other column", "foreign key into", "primary key")
_LINKS = tuple(link.name.lower() for link in Link)
_BY_PAIR = {
    "word, word": tuple(map(str, range(-_MAX_DISTANCE, _MAX_DISTANCE + 1))),
    "column, column": (*_KEYS, "same table"),
    "table, table": _KEYS,
    "column, table": _MEMBERSHIPS,
    "table, column": _MEMBERSHIPS,
    "word, column": _LINKS,
    "column, word": _LINKS,
    "word, table": _LINKS,
    "table, word": _LINKS,
}
TYPES = [f"{pair}: {name}" for pair, names in _BY_PAIR.items() for name in names]
_FIRST = {pair: TYPES.index(f"{pair}: {names[0]}") for pair, names in _BY_PAIR.items()}


def relation_types(graph: Graph, with_schema: bool) -> np.ndarray:
    """Numbers in `TYPES`: [nodes, nodes]. Without the schema, a name relates only to itself."""
    words, columns, _ = graph.counts
    distances = np.arange(words)[None] - np.arange(words)[:, None]
    linked = np.zeros((words, sum(graph.counts)), np.int8)
    word, name, link = np.array(graph.links, int).reshape(-1, 3).T
    linked[word, name] = link
    to_columns, to_tables = linked[:, words : words + columns], linked[:, words + columns :]
    among_columns, memberships, among_tables = _schema_relations(graph, with_schema)
    blocks = [
        [distances.clip(-_MAX_DISTANCE, _MAX_DISTANCE) + _MAX_DISTANCE, to_columns, to_tables],
        [to_columns.T, among_columns, memberships],
        [to_tables.T, memberships.T, among_tables],
    ]
    kinds = ("word", "column", "table")
    numbered = [
        [block + _FIRST[f"{first}, {second}"] for second, block in zip(kinds, row, strict=True)]
        for first, row in zip(kinds, blocks, strict=True)
    ]
    return np.block(numbered).astype(np.int8)


def _schema_relations(graph: Graph, with_schema: bool) -> tuple[np.ndarray, ...]:
    _, columns, tables = graph.counts
    among_columns, among_tables = (np.zeros((n, n), np.int8) for n in (columns, tables))
    memberships = np.zeros((columns, tables), np.int8)
    if with_schema:
        table_of, primary = np.array(graph.column_tables), list(graph.primary_keys)
        source, target = np.array(graph.foreign_keys, int).reshape(-1, 2).T
        among_columns = _references(columns, source, target)
        among_columns[(among_columns == 0) & (table_of[:, None] == table_of)] = len(_KEYS)
        among_tables = _references(tables, table_of[source], table_of[target])
        memberships[np.arange(columns), table_of] = _MEMBERSHIPS.index("other column")
        memberships[source, table_of[target]] = _MEMBERSHIPS.index("foreign key into")
        memberships[primary, table_of[primary]] = _MEMBERSHIPS.index("primary key")
    for square in (among_columns, among_tables):
        np.fill_diagonal(square, _KEYS.index("itself"))
    return among_columns, memberships, among_tables


def _references(size: int, source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Numbers in `_KEYS`, where one direction counts 1 and the other 2."""
    refers = np.zeros((size, size), np.int8)
    refers[source, target] = 1
    return refers + 2 * refers.T
