"""A query in the parts that Spider's scores compare, with its names resolved in a schema."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from fw_parsing.spider import syntax
from fw_parsing.spider.schema import Schema
from fw_parsing.spider.syntax import Unparsable

# These are the keys of sqlglot's nodes.
_AGGREGATES = {"max", "min", "count", "sum", "avg"}
_ARITHMETIC = {"add", "sub", "mul", "div"}
_COMPARISONS = {"eq", "neq", "gt", "gte", "lt", "lte", "like", "is"}
_SET_OPERATORS = {"union", "intersect", "except"}
_CLAUSES = {"expressions", "distinct", "from_", "joins", "where", "group", "having"}
_ENDINGS = {"order", "limit"}


class Column(NamedTuple):
    name: str
    """`table.column`, or `*`."""
    aggregate: str | None = None
    distinct: bool = False


class Expression(NamedTuple):
    columns: tuple[Column, ...]
    operator: str | None = None
    """The arithmetic between two columns."""


class Condition(NamedTuple):
    negated: bool
    operator: str
    subject: Expression
    operands: "tuple[Query | Expression | str | float | None, ...]"


class Conditions(NamedTuple):
    items: tuple[Condition, ...] = ()
    connectors: tuple[str, ...] = ()


class Query(NamedTuple):
    distinct: bool
    select: tuple[tuple[str | None, Expression], ...]
    """Each item's aggregate and expression."""
    tables: "tuple[str | Query, ...]"
    joins: Conditions
    where: Conditions
    group: tuple[Column, ...]
    having: Conditions
    order: tuple[Expression, ...]
    direction: str | None
    limit: float | None
    set_operator: str | None = None
    right: "Query | None" = None


def parse(query: str, schema: Schema, scoped: bool = False) -> Query:
    """As in the official scores, an alias holds for the whole query, and its last use wins.

    With `scoped` it holds for its own SELECT first, as in SQL.
    """
    root = syntax.tree(syntax.standard(query))
    try:
        return _Reader(root, schema, scoped).query(root)
    except RecursionError as error:
        raise Unparsable("it is nested too deeply") from error


def _unsupported(node: Any) -> Unparsable:
    return Unparsable(f"Spider's scores do not cover {node.sql(dialect='sqlite')[:60]}")


def _only(node: Any, allowed: set[str]) -> Any:
    """Whatever the scores would overlook must not let a query pass for another."""
    if any(value and key not in allowed for key, value in node.args.items()):
        raise _unsupported(node)
    return node


def _unwrapped(node: Any) -> Any:
    while node.key in ("paren", "subquery"):
        node = _only(node, {"this", "alias"}).this
    return node


class _Reader:
    def __init__(self, root: Any, schema: Schema, scoped: bool) -> None:
        self.schema, self.scoped = schema, scoped
        tables = [each for each in root.walk() if each.key == "table" and each.alias]
        tables.sort(key=lambda table: table.this.meta.get("start", 0))
        self.aliases = {table.alias.lower(): table.name.lower() for table in tables}

    def query(self, node: Any) -> Query:
        """sqlglot nests set operators to the left, and Spider to the right."""
        node = whole = _unwrapped(node)
        result: Query | None = None
        operator = None
        while node.key in _SET_OPERATORS:
            if not _only(node, {"this", "expression", "distinct", *_ENDINGS}).args.get("distinct"):
                raise _unsupported(node)
            part = self._select(_unwrapped(node.expression), whole if result is None else None)
            result = part._replace(set_operator=operator, right=result)
            operator, node = node.key, _unwrapped(node.this)
        return self._select(node)._replace(set_operator=operator, right=result)

    def _select(self, node: Any, ending: Any = None) -> Query:
        """`ending` has the ORDER BY and LIMIT that follow the last part of a set operation."""
        if node.key != "select" or not node.args.get("from_") or not node.expressions:
            raise _unsupported(node)
        clauses = dict(_only(node, _CLAUSES | _ENDINGS).args)
        clauses |= {key: ending.args[key] for key in _ENDINGS if ending and ending.args.get(key)}
        joins = [_only(join, {"this", "on"}) for join in clauses.get("joins") or ()]
        tables = tuple(self._table(each.this) for each in (clauses["from_"], *joins))
        scope = [table for table in tables if isinstance(table, str)]

        def items(clause: str) -> list[Any]:
            return (
                _only(clauses[clause], {"expressions"}).expressions if clauses.get(clause) else []
            )

        def conditions(clause: str) -> Conditions:
            return self._conditions([clauses[clause].this] if clauses.get(clause) else [], scope)

        # sqlglot gives a join without a condition the condition TRUE.
        on = [each for join in joins if (each := join.args.get("on")) and each.key != "boolean"]
        stated = [desc for each in items("order") if (desc := each.args.get("desc")) is not None]
        direction = "desc" if stated and stated[-1] else "asc"
        limit = clauses.get("limit")
        return Query(
            distinct=bool(clauses.get("distinct")),
            select=tuple(self._selected(each, scope) for each in node.expressions),
            tables=tables,
            joins=self._conditions(on, scope),
            where=conditions("where"),
            group=tuple(self._column(each, scope) for each in items("group")),
            having=conditions("having"),
            order=tuple(self._expression(each.this, scope) for each in items("order")),
            direction=direction if items("order") else None,
            limit=_number(limit.expression or limit) if limit else None,
        )

    def _table(self, node: Any) -> "str | Query":
        if node.key != "table":
            return self.query(node)
        if (name := _only(node, {"this", "alias"}).name.lower()) not in self.schema.tables:
            raise Unparsable(f'{self.schema.database} has no table "{name}"')
        return str(name)

    def _selected(self, node: Any, scope: Sequence[str]) -> tuple[str | None, Expression]:
        node = _unwrapped(node)
        if node.key in _AGGREGATES:
            return node.key, self._expression(_argument(node), scope)
        return None, self._expression(node, scope)

    def _expression(self, node: Any, scope: Sequence[str]) -> Expression:
        node = _unwrapped(node)
        if node.key in _ARITHMETIC:
            sides = (self._column(side, scope) for side in (node.this, node.expression))
            return Expression(tuple(sides), node.key)
        return Expression((self._column(node, scope),))

    def _column(self, node: Any, scope: Sequence[str]) -> Column:
        node, aggregate, distinct = _unwrapped(node), None, False
        if node.key in _AGGREGATES:
            aggregate, node = node.key, _unwrapped(_argument(node))
        if node.key == "distinct" and len(node.expressions) == 1:
            distinct, node = True, _unwrapped(node.expressions[0])
        if node.key == "star":
            return Column("*", aggregate, distinct)
        if node.is_string:
            raise Unparsable(f'"{node.name}" is quoted as a text. Put a name in backticks instead')
        if node.key != "column":
            raise _unsupported(node)
        name, qualifier = _only(node, {"this", "table"}).name.lower(), node.table.lower()
        tables = [self.aliases.get(qualifier, qualifier)] if qualifier else scope
        if self.scoped and qualifier and (source := syntax.source(node)):
            tables = [source.name.lower()]
        for table in tables:
            if name in self.schema.tables.get(table, ()):
                return Column(f"{table}.{name}", aggregate, distinct)
        raise Unparsable(f'there is no column "{name}" in {", ".join(tables) or "a table of FROM"}')

    def _conditions(self, nodes: Sequence[Any], scope: Sequence[str]) -> Conditions:
        def flat(node: Any) -> Iterator[Any]:
            if node.key in ("and", "or"):
                yield from (*flat(node.this), node.key, *flat(node.expression))
            else:
                yield self._condition(node, scope)

        parts: list[Any] = [part for node in nodes for part in ("and", *flat(node))][1:]
        return Conditions(tuple(parts[::2]), tuple(parts[1::2]))

    def _condition(self, node: Any, scope: Sequence[str]) -> Condition:
        negated = node.key == "not"
        node = node.this if negated else node
        if node.key == "between":
            operands = [node.args["low"], node.args["high"]]
        elif node.key == "in":
            operands = [node.args["query"]] if node.args.get("query") else node.expressions
        else:
            operands = [node.expression] if node.key in _COMPARISONS else []
        if len(operands) != (2 if node.key == "between" else 1):
            raise _unsupported(node)
        return Condition(
            negated != bool(node.args.get("negate")),
            node.key,
            self._expression(node.this, scope),
            tuple(self._operand(_unwrapped(each), scope) for each in operands),
        )

    def _operand(self, node: Any, scope: Sequence[str]) -> "Query | Expression | str | float":
        if node.key == "select" or node.key in _SET_OPERATORS:
            return self.query(node)
        if node.is_string:
            return str(node.name)
        return _number(node) if node.key in ("literal", "neg") else self._expression(node, scope)


def _argument(aggregate: Any) -> Any:
    if _only(aggregate, {"this", "big_int"}).this is None:
        raise _unsupported(aggregate)
    return aggregate.this


def _number(node: Any) -> float:
    try:
        return float(node.sql())
    except ValueError as error:
        raise _unsupported(node) from error
