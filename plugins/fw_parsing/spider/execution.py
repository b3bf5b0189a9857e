"""Running queries in SQLite, read-only and for a limited time."""

import sqlite3
import time
from contextlib import closing
from pathlib import Path
from typing import Any

from fw import UserError
from fw_parsing.spider import syntax
from fw_parsing.spider.matching import normalized
from fw_parsing.spider.query import Expression, Query
from fw_parsing.spider.schema import Schema

Rows = list[tuple[Any, ...]]

_INSTRUCTIONS_BETWEEN_CHECKS = 10_000
_READING = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION)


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
        connection.text_factory = bytes  # some published databases hold text that is not UTF-8
        # A read-only connection could still create files, with ATTACH or VACUUM INTO.
        connection.set_authorizer(
            lambda action, *_: sqlite3.SQLITE_OK if action in _READING else sqlite3.SQLITE_DENY
        )
        connection.set_progress_handler(
            lambda: time.monotonic() > deadline, _INSTRUCTIONS_BETWEEN_CHECKS
        )
        cursor = connection.execute(syntax.runnable(query))
        return cursor.fetchall() if most is None else cursor.fetchmany(most)


def by_expression(query: Query, schema: Schema, rows: Rows) -> dict[Expression, list[Any]]:
    """What the original evaluator compares: the order of columns is free, and that of rows not."""
    selected = enumerate(normalized(query, schema).select)
    return {expression: [row[place] for row in rows] for place, (_, expression) in selected}
