"""Exact set match, and a query's hardness."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from fw_parsing.spider.query import Column, Condition, Conditions, Expression, Query
from fw_parsing.spider.schema import Schema


def normalized(query: Query, schema: Schema) -> Query:
    """Without values and DISTINCT, and with one column standing for all that keys link it to."""

    def column(each: Column) -> Column:
        in_from = each.name.partition(".")[0] in query.tables
        name = schema.stand_ins.get(each.name, each.name) if in_from else each.name
        return Column(name, each.aggregate)

    return _with_columns(_without_values(query), column)


def _map_conditions(query: Query, change: Callable[[Condition], Condition]) -> Query:
    def changed(conditions: Conditions) -> Conditions:
        return conditions._replace(items=tuple(map(change, conditions.items)))

    return query._replace(
        joins=changed(query.joins), where=changed(query.where), having=changed(query.having)
    )


def _without_values(query: Query) -> Query:
    def erase(condition: Condition) -> Condition:
        kept = (_without_values(x) if isinstance(x, Query) else None for x in condition.operands)
        return condition._replace(operands=tuple(kept))

    return _map_conditions(query, erase)._replace(
        right=query.right and _without_values(query.right)
    )


def _with_columns(query: Query, change: Callable[[Column], Column]) -> Query:
    """Subqueries stay as they are."""

    def expression(each: Expression) -> Expression:
        return each._replace(columns=tuple(map(change, each.columns)))

    return _map_conditions(query, lambda c: c._replace(subject=expression(c.subject)))._replace(
        distinct=False,
        select=tuple((aggregate, expression(each)) for aggregate, each in query.select),
        group=tuple(map(change, query.group)),
        order=tuple(map(expression, query.order)),
        right=query.right and _with_columns(query.right, change),
    )


def exact_set_match(predicted: Query, gold: Query, schema: Schema) -> bool:
    return _comparison_key(normalized(predicted, schema)) == _comparison_key(
        normalized(gold, schema)
    )


def _comparison_key(query: Query) -> list[Any]:
    conditions, connectors = _all_conditions(query)
    keywords = {each.operator for each in conditions} & {"in", "like"}
    keywords |= {"not" for each in conditions if each.negated} | {"or"} & set(connectors)
    return [
        Counter(query.select),
        Counter(query.tables),
        Counter(query.where.items),
        set(query.where.connectors),
        [column.name for column in query.group],
        query.having if query.group else bool(query.having.items),
        (query.order, query.direction, query.limit is None),
        keywords,
        (query.set_operator, query.right and _comparison_key(query.right)),
    ]


def _all_conditions(query: Query) -> Conditions:
    clauses = (query.joins, query.where, query.having)
    return Conditions(
        tuple(item for clause in clauses for item in clause.items),
        tuple(connector for clause in clauses for connector in clause.connectors),
    )


def hardness(query: Query) -> str:
    conditions, connectors = _all_conditions(query)
    clauses = sum(map(bool, (query.where.items, query.group, query.order, query.limit is not None)))
    clauses += len(query.tables) - 1 + connectors.count("or")
    clauses += sum(each.operator == "like" for each in conditions)
    nested = sum(isinstance(x, Query) for each in conditions for x in each.operands)
    if query.right is not None:
        nested += 1

    columns = [*query.group, *(column for each in query.order for column in each.columns)]
    aggregates = sum(bool(aggregate) for aggregate, _ in query.select)
    aggregates += sum(bool(column.aggregate) for column in columns)
    # The official count takes these for aggregates, and leaves out those of HAVING.
    aggregates += sum(each.negated for each in (*query.where.items, *query.having.items))
    aggregates += len(query.having.connectors)
    counts = (aggregates, len(query.select), len(query.where.items), len(query.group))
    others = sum(count > 1 for count in counts)

    if clauses <= 1 and not others and nested <= 1:
        return "hard" if nested else "easy"
    if not nested and ((others <= 2 and clauses <= 1) or (others < 2 and clauses <= 2)):
        return "medium"
    if not nested and ((others > 2 and clauses <= 2) or (others <= 2 and clauses == 3)):
        return "hard"
    return "extra"
