"""Database schemas, as `tables.json` gives them. SQL names are kept in lower case."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import attrs

from fw import UserError
from fw.data import read_rows

COLUMN_TYPES = ("text", "number", "time", "boolean", "others")


@attrs.frozen(eq=False, slots=False)
class Schema:
    database: str
    tables: Mapping[str, Sequence[str]]
    """Each one's columns."""
    readable: Mapping[str, str]
    """The plain-words name of each `table` and `table.column`."""
    stand_ins: Mapping[str, str]
    """For each `table.column` in a foreign key, the first column that it is linked with."""
    original: Mapping[str, str]
    """Each `table` and `table.column` as the database spells it."""
    types: Mapping[str, str]
    """Of each `table.column`: text, number, time, boolean or others."""
    primary_keys: Sequence[str]
    foreign_keys: Sequence[Sequence[str]]
    """Pairs of columns, of which the first refers to the second."""
    composite_keys: Sequence[Sequence[Sequence[str]]] = ()
    """The groups of those pairs that are one key. Spider's own schemas do not say."""

    @cached_property
    def columns(self) -> dict[str, str]:
        """The table of each `table.column`, table after table."""
        return {f"{table}.{name}": table for table, own in self.tables.items() for name in own}

    @property
    def size(self) -> int:
        return sum(map(len, self.tables.values()))


def read_schemas(path: Path, encoding: str | None = None) -> dict[str, Schema]:
    schemas = {}
    for row in read_rows(path, "json", encoding=encoding):
        try:
            schemas[row.cells["db_id"]] = schema_of(row.cells)
        except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
            raise UserError(
                f"{row.origin} is not a schema as in Spider's tables.json ({error!r}).", ".tables"
            ) from error
    return schemas


def schema_of(entry: Mapping[str, Any]) -> Schema:
    names = [name.lower() for name in entry["table_names_original"]]
    tables: dict[str, list[str]] = {name: [] for name in names}
    readable = dict(zip(names, entry["table_names"], strict=True))
    original = dict(zip(names, entry["table_names_original"], strict=True))
    columns = []
    for (table, name), (_, words) in zip(
        entry["column_names_original"], entry["column_names"], strict=True
    ):
        columns.append(f"{names[table]}.{name.lower()}" if table >= 0 else "*")
        if table >= 0:
            tables[names[table]].append(name.lower())
            readable[columns[-1]], original[columns[-1]] = words, name
    # As in the official scores, a key joins the first group that it touches. Groups never merge.
    groups: list[set[int]] = []
    for key in map(set, entry["foreign_keys"]):
        if touched := next((group for group in groups if group & key), None):
            touched |= key
        else:
            groups.append(key)
    stand_ins = {columns[index]: columns[min(group)] for group in groups for index in group}
    given = dict(zip(columns, entry.get("column_types") or (), strict=False))
    types = {name: given[name] if given.get(name) in COLUMN_TYPES else "others" for name in columns}
    # A key of several columns is a list of them.
    keys = (key if isinstance(key, list) else [key] for key in entry.get("primary_keys") or ())
    primary = [columns[index] for key in keys for index in key]
    foreign = [(columns[source], columns[target]) for source, target in entry["foreign_keys"]]
    unique = list(dict.fromkeys(foreign))
    composite = [
        [(columns[source], columns[target]) for source, target in key]
        for key in entry.get("composite_keys", ())
    ]
    return Schema(
        entry["db_id"], tables, readable, stand_ins, original, types, primary, unique, composite
    )
