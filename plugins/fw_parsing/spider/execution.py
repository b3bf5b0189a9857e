"""Running queries in SQLite, read-only and for a limited time."""

import sqlite3
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from fw import UserError
from fw_parsing.spider import syntax
from fw_parsing.spider.matching import normalized
from fw_parsing.spider.query import Expression, Query
from fw_parsing.spider.schema import Schema

Rows = list[tuple[Any, ...]]

_INSTRUCTIONS_BETWEEN_CHECKS = 10_000
_READING = (
    sqlite3.SQLITE_SELECT,
    sqlite3.SQLITE_READ,
    sqlite3.SQLITE_FUNCTION,
    sqlite3.SQLITE_RECURSIVE,
)
_VIRTUAL_TABLES = "SELECT name FROM sqlite_master WHERE type = 'table' AND rootpage = 0"


def database_path(folder: Path, name: str) -> Path:
    return folder / name / f"{name}.sqlite"


def database_file(folder: Path, name: str) -> Path:
    if not (file := database_path(folder, name)).is_file():
        raise UserError(
            f'the database "{name}" is not at {file}. Add it, or leave databases out to score '
            "exact match alone.",
            ".databases",
        )
    return file


def connect(file: Path) -> sqlite3.Connection:
    return sqlite3.connect(f"{file.resolve().as_uri()}?mode=ro", uri=True)


def execute(file: Path, query: str, seconds: float, most: int | None = None) -> Rows:
    """At most `most` rows. Raises `sqlite3.Error`, also when the time is up."""
    deadline = time.monotonic() + seconds
    with closing(connect(file)) as connection:
        # Opening a virtual table, such as a full-text index, asks for more than to read.
        for (name,) in connection.execute(_VIRTUAL_TABLES).fetchall():
            with suppress(sqlite3.OperationalError):  # the query itself tells, if it needs that one
                connection.execute(f"SELECT 1 FROM {syntax.quoted(name)} LIMIT 0")
        connection.text_factory = bytes  # some published databases hold text that is not UTF-8
        # A read-only connection could still create files, with ATTACH or VACUUM INTO.
        connection.set_authorizer(_only_reading)
        connection.set_progress_handler(
            lambda: time.monotonic() > deadline, _INSTRUCTIONS_BETWEEN_CHECKS
        )
        cursor = connection.execute(syntax.runnable(query))
        return cursor.fetchall() if most is None else cursor.fetchmany(most)


def _only_reading(action: int, name: str | None, *_: Any) -> int:
    is_of_index = (action, name) == (sqlite3.SQLITE_PRAGMA, "data_version")  # FTS5 asks it
    return sqlite3.SQLITE_OK if action in _READING or is_of_index else sqlite3.SQLITE_DENY


def by_expression(query: Query, schema: Schema, rows: Rows) -> dict[Expression, list[Any]]:
    """What the original evaluator compares: the order of columns is free, and that of rows not."""
    selected = enumerate(normalized(query, schema).select)
    return {expression: [row[place] for row in rows] for place, (_, expression) in selected}
