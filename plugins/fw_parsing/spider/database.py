"""Reading a SQLite file: its schema, and which columns hold which words."""

import logging
import re
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from fw import UserError
from fw_parsing.spider.execution import connect
from fw_parsing.spider.schema import Schema, schema_of
from fw_parsing.spider.syntax import quoted
from fw_parsing.sql.question import Splitter

log = logging.getLogger("fw.parsing")

_TYPES = {
    "time": "DATE|TIME|YEAR",
    "boolean": "BOOL|^BIT",
    "text": "CHAR|CLOB|TEXT",
    "number": "INT|REAL|FLOA|DOUB|NUM|DEC",
}
_BETWEEN_WORDS = re.compile(r"_|(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_RELATIONS = r"""SELECT name, type FROM sqlite_master
WHERE type IN ('table', 'view') AND name NOT LIKE 'sqlite\_%' ESCAPE '\'"""
_COLUMNS = "SELECT name, type, pk FROM pragma_table_xinfo(?) WHERE hidden != 1"
_FOREIGN_KEYS = (
    'SELECT "from", "table", "to", seq, id FROM pragma_foreign_key_list(?) ORDER BY id DESC'
)


@contextmanager
def _reading(file: Path) -> Iterator[sqlite3.Connection]:
    if not file.is_file():
        raise UserError(f"there is no file {file}.")
    try:
        with closing(connect(file)) as connection:
            yield connection
    except sqlite3.Error as error:
        raise UserError(f"cannot read {file} as a SQLite database: {error}.") from error


def read_schema(file: Path) -> Schema:
    """Of its tables and views. A readable name is the SQL name, parted at _ and at capitals."""
    with _reading(file) as connection:
        by_table = dict(_columns_by_table(file, connection))
        references = [
            (table, *key)
            for table in by_table
            for key in connection.execute(_FOREIGN_KEYS, [table])
        ]
    tables = list(by_table)
    columns: list[Any] = [(n, *column) for n, own in enumerate(by_table.values()) for column in own]
    names = Counter(f"{tables[table]}.{name}".lower() for table, name, _, _ in columns)
    for name, count in names.items():
        if count > 1:
            raise UserError(f'{file} has two columns that are "{name}" in lower case. Rename one.')
    keys = _foreign_keys(file, tables, columns, references)
    if not columns:
        raise UserError(f"{file} has no tables to ask about.")
    return schema_of(
        {
            "db_id": file.stem,
            "table_names_original": tables,
            "table_names": list(map(_readable, tables)),
            "column_names_original": [(table, name) for table, name, _, _ in columns],
            "column_names": [(table, _readable(name)) for table, name, _, _ in columns],
            "column_types": [_type(declared) for _, _, declared, _ in columns],
            "primary_keys": [index for index, (*_, is_key) in enumerate(columns) if is_key],
            "foreign_keys": [pair for key in keys for pair in key],
            "composite_keys": [key for key in keys if len(key) > 1],
        }
    )


def columns_with_words(
    file: Path, schema: Schema, wanted: Collection[str], splitter: Splitter
) -> dict[str, list[str]]:
    """For each of the `wanted` words, in lower case, the columns with a text cell that has it.

    Views are not searched, since one may take any time to compute.
    """
    found: dict[str, list[str]] = defaultdict(list)
    with _reading(file) as connection:
        connection.text_factory = lambda cell: cell.decode(errors="replace")
        views = {name.lower() for name, kind in connection.execute(_RELATIONS) if kind == "view"}
        for column, table in schema.columns.items():
            if table in views:
                continue
            name, source = quoted(schema.original[column]), quoted(schema.original[table])
            cells = connection.execute(f"SELECT {name} FROM {source} WHERE typeof({name}) = 'text'")
            words = (term for (cell,) in cells for term in splitter.terms(cell))
            for word in {word for word in words if word in wanted}:
                found[word].append(column)
    return dict(found)


def _columns_by_table(
    file: Path, connection: sqlite3.Connection
) -> Iterator[tuple[str, list[Any]]]:
    """Without the tables in which an index, such as a full-text one, keeps its own data."""
    inner = {row[1] for row in connection.execute("PRAGMA table_list") if row[2] == "shadow"}
    for name, kind in connection.execute(_RELATIONS).fetchall():
        try:
            if name not in inner:
                yield name, connection.execute(_COLUMNS, [name]).fetchall()
        except sqlite3.OperationalError as error:
            log.warning(
                "%s: the %s %s cannot be read (%s), so it is left out.", file, kind, name, error
            )


def _foreign_keys(
    file: Path, tables: list[str], columns: list[Any], references: list[Any]
) -> list[list[tuple[int, int]]]:
    """Each one's pairs of columns. One that names no column refers to the primary key."""
    indices: dict[tuple[str, str | int], int] = {}
    for index, (table, name, _, place_in_key) in enumerate(columns):
        indices[tables[table].lower(), name.lower()] = index
        if place_in_key:
            indices[tables[table].lower(), place_in_key - 1] = index
    keys = defaultdict(list)
    for table, column, parent, parent_column, place, number in references:
        target = parent.lower(), parent_column.lower() if parent_column else place
        if target in indices:
            keys[table, number].append((indices[table.lower(), column.lower()], indices[target]))
        else:
            log.warning("%s: %s.%s refers to a key that %s lacks.", file, table, column, parent)
    return list(keys.values())


def _readable(name: str) -> str:
    return " ".join(_BETWEEN_WORDS.sub(" ", name).lower().split()) or name


def _type(declared: str) -> str:
    matching = (kind for kind, pattern in _TYPES.items() if re.search(pattern, declared.upper()))
    return next(matching, "others")
