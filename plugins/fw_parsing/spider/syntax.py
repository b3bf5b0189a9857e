"""From text to sqlglot's tree, allowing for how Spider spells SQL."""

import functools
import re
from typing import Any

from fw.config import import_extra

_STRING = r"""'(?:[^']|'')*'|"(?:[^"]|"")*\""""
_SPLIT_OPERATOR = r"[!<>]\s+="
_NAME_WITH_DIGIT_FIRST = r"(?<![\w`])\d+_\w+"
_CLAUSE_ORDER = ["SELECT", "FROM", "JOIN", "WHERE", "GROUP_BY", "HAVING", "ORDER_BY", "LIMIT"]


class Unparsable(ValueError):
    """It is not SQL, or not the part of SQL that Spider's scores cover, or not for this schema."""


@functools.cache
def sqlglot() -> Any:
    return import_extra("sqlglot", "parsing")


def runnable(query: str) -> str:
    """With `! =` closed up, and names such as 18_49_share quoted, so that SQLite can read it."""

    def mend(match: re.Match[str]) -> str:
        text = match[0]
        return text if text[0] in "'\"" else f"`{text}`" if text[0].isdigit() else f"{text[0]}="

    return re.sub(f"{_STRING}|{_SPLIT_OPERATOR}|{_NAME_WITH_DIGIT_FIRST}", mend, query)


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
        details = getattr(error, "errors", None)
        where = f'near "{details[0]["highlight"]}"' if details else "perhaps for an unclosed quote"
        raise Unparsable(f"it is not valid SQL, {where}") from error
    except RecursionError as error:
        raise Unparsable("it is nested too deeply") from error
    if len(statements) > 1:
        raise Unparsable("it is more than one statement")
    _check_clause_order(query)
    return statements[0]


def _check_clause_order(query: str) -> None:
    """sqlglot takes clauses in any order, and SQL does not."""
    reached = [0]  # for each open parenthesis
    for token in sqlglot().tokenize(query, read="sqlite"):
        kind = token.token_type.name
        if kind == "L_PAREN":
            reached.append(0)
        elif kind == "R_PAREN":
            reached.pop()
        elif kind in _CLAUSE_ORDER:
            if 0 < (rank := _CLAUSE_ORDER.index(kind)) < reached[-1]:
                raise Unparsable(f"its {token.text.upper()} comes too late")
            reached[-1] = rank
