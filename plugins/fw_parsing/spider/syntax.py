"""From text to sqlglot's tree, allowing for how Spider spells SQL."""

import functools
import re
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any

from fw.config import import_extra

_STRING = r"""'(?:[^']|'')*'|"(?:[^"]|"")*\""""
_QUOTED_NAME = r"`(?:[^`]|``)*`"
_SPLIT_OPERATOR = r"[!<>]\s+="
_AWKWARD_NAME = r"(?<![\w`])(?:\d+_\w+|(?i:cast)(?=\.))"
_JOIN_WORDS = {"JOIN", "INNER", "LEFT", "RIGHT", "FULL", "OUTER", "CROSS", "NATURAL"}


class Unparsable(ValueError):
    """It is not SQL, or not the part of SQL that Spider's scores cover, or not for this schema."""


@functools.cache
def sqlglot() -> Any:
    return import_extra("sqlglot", "parsing")


def quoted(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def runnable(query: str) -> str:
    """With `! =` closed up, and the names 18_49_share and cast quoted, for SQLite to read."""

    def fix(match: re.Match[str]) -> str:
        text = match[0]
        if text[0] in "'\"`":
            return text
        return f"`{text}`" if text[0].isalnum() else f"{text[0]}="

    return re.sub(f"{_STRING}|{_QUOTED_NAME}|{_SPLIT_OPERATOR}|{_AWKWARD_NAME}", fix, query)


def standard(query: str) -> str:
    """Also with single quotes round every string. In Spider, double quotes never mark a name."""

    def requote(match: re.Match[str]) -> str:
        inside = match[0][1:-1].replace('""', '"').replace("'", "''")
        return f"'{inside}'" if match[0][0] == '"' else match[0]

    return re.sub(f"{_STRING}|{_QUOTED_NAME}", requote, runnable(query))


def tree(query: str) -> Any:
    """For a query in `standard` spelling."""
    if not re.match(r"[\s(]*select\b", query, re.IGNORECASE):
        raise Unparsable("it does not begin with SELECT")
    try:
        dialect = sqlglot().Dialect.get_or_raise("sqlite")
        tokens = list(_with_join_conditions(dialect.tokenize(query)))
        statements = [each for each in dialect.parser().parse(tokens, query) if each]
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


def tables(select: Any) -> list[Any]:
    clauses = [select.args.get("from_"), *(select.args.get("joins") or ())]
    return [clause.this for clause in clauses if clause and clause.this.key == "table"]


def source(column: Any) -> Any:
    """The table that a qualified column belongs to, by SQL's own rules of scope."""
    select = column.parent_select
    while select:
        for table in tables(select):
            if table.alias_or_name.lower() == column.table.lower():
                return table
        select = select.parent_select
    return None


def _with_join_conditions(tokens: Iterable[Any]) -> Iterator[Any]:
    """sqlglot takes time exponential in a chain of joins without ON, so each gets ON TRUE."""
    kinds, lacks_condition = sqlglot().TokenType, [False]  # one for each open bracket
    for token in tokens:
        kind = token.token_type.name
        if kind in _JOIN_WORDS and lacks_condition[-1]:
            yield from (sqlglot().tokens.Token(kinds[word], word) for word in ("ON", "TRUE"))
        if kind in _JOIN_WORDS or kind in ("ON", "USING", "COMMA", "FROM"):
            lacks_condition[-1] = kind == "JOIN"
        elif kind == "L_PAREN":
            lacks_condition.append(False)
        elif kind == "R_PAREN" and lacks_condition[1:]:
            lacks_condition.pop()
        yield token


def _check_with_sqlite(query: str) -> None:
    """sqlglot skips stray tokens and takes clauses in any order, and SQL does not."""
    with closing(sqlite3.connect(":memory:")) as connection:
        try:
            connection.execute(f"EXPLAIN {query}")
        except sqlite3.Error as error:  # a valid query fails too, for want of its tables
            if re.search("syntax error|incomplete input|unrecognized token", str(error)):
                raise Unparsable(f"it is not valid SQL ({error})") from error
