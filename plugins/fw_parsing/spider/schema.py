"""Database schemas, as `tables.json` gives them. SQL names are kept in lower case."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from fw import UserError
from fw.data import read_rows


@attrs.frozen(eq=False)
class Schema:
    database: str
    tables: Mapping[str, Sequence[str]]
    """Each one's columns."""
    readable: Mapping[str, str]
    """The plain-words name of each `table` and `table.column`."""
    stand_ins: Mapping[str, str]
    """For each `table.column` in a foreign key, the first column that it is linked with."""

    @property
    def size(self) -> int:
        return sum(map(len, self.tables.values()))


def read_schemas(path: Path, encoding: str | None = None) -> dict[str, Schema]:
    schemas = {}
    for row in read_rows(path, "json", encoding=encoding):
        try:
            schemas[row.cells["db_id"]] = _schema(row.cells)
        except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
            raise UserError(
                f"{row.origin} is not a schema as in Spider's tables.json ({error!r}).", ".tables"
            ) from error
    return schemas


def _schema(entry: Mapping[str, Any]) -> Schema:
    names = [name.lower() for name in entry["table_names_original"]]
    tables: dict[str, list[str]] = {name: [] for name in names}
    readable = dict(zip(names, entry["table_names"], strict=True))
    columns = []
    for (table, name), (_, words) in zip(
        entry["column_names_original"], entry["column_names"], strict=True
    ):
        columns.append(f"{names[table]}.{name.lower()}" if table >= 0 else "*")
        if table >= 0:
            tables[names[table]].append(name.lower())
            readable[columns[-1]] = words
    # As in the official scores, a key joins the first group that it touches. Groups never merge.
    groups: list[set[int]] = []
    for key in map(set, entry["foreign_keys"]):
        if touched := next((group for group in groups if group & key), None):
            touched |= key
        else:
            groups.append(key)
    stand_ins = {columns[index]: columns[min(group)] for group in groups for index in group}
    return Schema(entry["db_id"], tables, readable, stand_ins)
