"""From text to sqlglot's tree, allowing for how Spider spells SQL."""

import functools
import re
import sqlite3
from contextlib import closing
from typing import Any

from fw.config import import_extra

_STRING = r"""'(?:[^']|'')*'|"(?:[^"]|"")*\""""
_SPLIT_OPERATOR = r"[!<>]\s+="
_AWKWARD_NAME = r"(?<![\w`])(?:\d+_\w+|(?i:cast)(?=\.))"


class Unparsable(ValueError):
    """It is not SQL, or not the part of SQL that Spider's scores cover, or not for this schema."""


@functools.cache
def sqlglot() -> Any:
    return import_extra("sqlglot", "parsing")


def runnable(query: str) -> str:
    """With `! =` closed up, and the names 18_49_share and cast quoted, for SQLite to read."""

    def fix(match: re.Match[str]) -> str:
        text = match[0]
        if text[0] in "'\"":
            return text
        return f"`{text}`" if text[0].isalnum() else f"{text[0]}="

    return re.sub(f"{_STRING}|{_SPLIT_OPERATOR}|{_AWKWARD_NAME}", fix, query)


def standard(query: str) -> str:
    """Also with single quotes round every string. In Spider, double quotes never mark a name."""

    def requote(match: re.Match[str]) -> str:
        inside = match[0][1:-1].replace('""', '"').replace("'", "''")
        return f"'{inside}'" if match[0][0] == '"' else match[0]

    return re.sub(_STRING, requote, runnable(query))


def tree(query: str) -> Any:
    """For a query in `standard` spelling."""
    if not re.match(r"[\s(]*select\b", query, re.IGNORECASE):
        raise Unparsable("it does not begin with SELECT")
    try:
        statements = [each for each in sqlglot().parse(query, read="sqlite") if each]
    except sqlglot().errors.SqlglotError as error:
        details = error.errors if isinstance(error, sqlglot().errors.ParseError) else None
        where = f'near "{details[0]["highlight"]}"' if details else "perhaps for an unclosed quote"
        raise Unparsable(f"it is not valid SQL, {where}") from error
    except RecursionError as error:
        raise Unparsable("it is nested too deeply") from error
    if len(statements) > 1:
        raise Unparsable("it is more than one statement")
    _check_with_sqlite(query)
    return statements[0]


def _check_with_sqlite(query: str) -> None:
    """sqlglot skips stray tokens and takes clauses in any order, and SQL does not."""
    with closing(sqlite3.connect(":memory:")) as connection:
        try:
            connection.execute(f"EXPLAIN {query}")
        except sqlite3.Error as error:  # a valid query fails too, for want of its tables
            if re.search("syntax error|incomplete input|unrecognized token", str(error)):
                raise Unparsable(f"it is not valid SQL ({error})") from error
