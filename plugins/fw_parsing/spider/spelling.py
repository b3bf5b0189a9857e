"""Prompts and targets as words, spelled so that a name or a value can be copied as it stands."""

import re
from typing import Any

from fw_parsing.spider import syntax
from fw_parsing.spider.schema import Schema

WORD = re.compile(r"\w+(?:[-./:@]\w+)*|\S")
_FILLERS = {"the", "of", "in", "a", "an", "is", "to", "and", "or", "id", "by", "for", "has"}


def prompt(
    question: str, schema: Schema, links: bool, types: bool = False, keys: bool = False
) -> str:
    """`question | table : column column | ...`; with `links`, # and ~ mark mentioned names.

    `types` and `keys` follow a column in brackets, as in `owner ( number references person . id )`.
    """
    words = WORD.findall(question)
    stems = [stem(word) for word in words]

    def name(key: str, spelled: str) -> list[str]:
        own = [stem(word) for word in schema.readable[key].split()]
        if links and f" {' '.join(own)} " in f" {' '.join(stems)} ":
            return ["#", spelled]
        return ["~", spelled] if links and set(own) & set(stems) - _FILLERS else [spelled]

    for table, columns in schema.tables.items():
        words += ["|", *name(table, table), ":"]
        for column in columns:
            key = f"{table}.{column}"
            notes = [*([schema.types[key]] if types else []), *(_keys(key, schema) if keys else [])]
            words += [*name(key, column), *(["(", *notes, ")"] if notes else [])]
    return " ".join(words)


def _keys(column: str, schema: Schema) -> list[str]:
    words = ["primary"] if column in schema.primary_keys else []
    for source, target in schema.foreign_keys:
        if source == column:
            table = schema.columns[target]
            words += ["references", table, ".", target.removeprefix(f"{table}.")]
    return words


def stem(word: str) -> str:
    """Just enough for a plural to meet its singular."""
    word = word.lower()
    return re.sub(r"(?<=\w{3})(ies|es|s|e|y)$", "", word) if word not in _FILLERS else word


def target(query: str) -> str:
    """In lower case but for its values, with table names for aliases, and only where needed."""
    query = syntax.standard(query)
    root, tokens = syntax.tree(query), syntax.sqlglot().tokenize(query, read="sqlite")
    words = [_spelled(token) for token in tokens]
    places = {token.start: place for place, token in enumerate(tokens)}

    def place(identifier: Any) -> int:
        return int(places[identifier.meta["start"]])

    nodes = list(root.walk())
    # A table that is joined with itself, or that a subquery refers back to, needs its alias.
    sources = {id(n): syntax.source(n) for n in nodes if n.key == "column" and n.table}
    columns = [(node, sources[id(node)]) for node in nodes if sources.get(id(node))]
    distant = {
        id(table) for node, table in columns if table.parent_select is not node.parent_select
    }

    def keeps_alias(table: Any) -> bool:
        namesakes = [
            t for t in syntax.tables(table.parent_select) if t.name.lower() == table.name.lower()
        ]
        return len(namesakes) > 1 or id(table) in distant

    for table in nodes:
        if table.key == "table" and table.alias and not keeps_alias(table):
            first, last = place(table.this) + 1, place(table.args["alias"].this)
            words[first : last + 1] = [""] * (last + 1 - first)
    for column, table in columns:
        at = place(column.args["table"])
        if not keeps_alias(table) and column.parent_select.args.get("joins"):
            words[at] = table.name.lower()
        elif not keeps_alias(table):
            words[at : at + 2] = ["", ""]
    return " ".join(" ".join(word for word in words if word != ";").split())


def _spelled(token: Any) -> str:
    if token.token_type.name != "STRING":
        return str(token.text).lower()
    inside = re.sub(r"^%|%$", " % ", token.text.replace("'", "''"))
    return f"' {inside} '"


def as_sql(words: str) -> str:
    """Takes out the spaces that `target` puts into strings and round dots."""

    def close_up(match: re.Match[str]) -> str:
        if match[1] is None:
            return "."
        return "'" + re.sub(r"^% | %$", "%", match[1].strip()) + "'"

    return re.sub(r"'((?:[^']|'')*)'| \. ", close_up, " ".join(words.split()))
