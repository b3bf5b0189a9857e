"""From the grammar's actions to SQL, with the joins that the foreign keys give."""

from collections.abc import Callable, Iterable, Sequence
from itertools import count

from fw_parsing.spider.syntax import quoted
from fw_parsing.sql import grammar
from fw_parsing.sql.grammar import ALL_COLUMNS, ANY_TEXT, COLUMN, COUNT_ALL, NONE, STOP, State
from fw_parsing.sql.question import Question, is_number

Step = str | int
"""A rule by its name, or a node by its number."""

_UNKNOWN_VALUE = "1"


def to_sql(actions: Iterable[int], question: Question, start: State = grammar.START) -> str:
    """Actions that stop short are completed."""
    whole = grammar.completed(actions, question.nodes, start)
    return _Printer(whole, question, start.wildcards).query()


class _Printer:
    def __init__(self, actions: Iterable[int], question: Question, wildcards: bool) -> None:
        self.question, self.schema, self._wildcards = question, question.schema, wildcards
        self._actions = iter(actions)
        self._columns = dict(zip(question.nodes.columns, self.schema.columns, strict=True))
        self._tables = dict(zip(question.nodes.tables, self.schema.tables, strict=True))
        self._aliases = (f"t{n}" for n in count(1) if f"t{n}" not in self.schema.tables)
        self._used: list[list[str]] = []
        """For each query that is open, the tables whose columns it has named."""

    def query(self) -> str:
        self._used.append([])
        select = "SELECT DISTINCT" if self._next() == "distinct" else "SELECT"
        items, where = ", ".join(self._list(self._expression)), self._conditions()
        group = ", ".join(self._list(self._column))
        having = self._conditions() if group else ""
        direction = self._rule()
        keys = [] if direction == NONE else self._list(self._expression)
        order = ", ".join(f"{key} {direction.upper()}" for key in keys)
        limit = self._rule().partition(" ")[2]
        clauses = {
            select: items,
            "FROM": self._from(),
            "WHERE": where,
            "GROUP BY": group,
            "HAVING": having,
            "ORDER BY": order,
            "LIMIT": limit,
        }
        self._used.pop()
        if (operator := self._rule()) != NONE:
            clauses[operator.upper()] = self.query()
        return " ".join(f"{keyword} {text}" for keyword, text in clauses.items() if text)

    def _next(self) -> Step:
        action = next(self._actions)
        return grammar.RULES[action] if action < grammar.FIRST_NODE else action - grammar.FIRST_NODE

    def _rule(self) -> str:
        return str(self._next())

    def _list(self, print_one: Callable[[Step], str]) -> list[str]:
        return [print_one(step) for step in iter(self._next, STOP)]

    def _column(self, node: Step) -> str:
        column = self._columns[int(node)]
        self._used[-1].append(self.schema.columns[column])
        return self._qualified(column)

    def _qualified(self, column: str) -> str:
        return f"{self._name(self.schema.columns[column])}.{self._name(column)}"

    def _name(self, key: str) -> str:
        return quoted(self.schema.original[key])

    def _expression(self, step: Step) -> str:
        rule = str(step)
        if rule in (COUNT_ALL, ALL_COLUMNS):
            return rule
        if rule in grammar.ARITHMETIC:
            left, right = self._expression(self._next()), self._expression(self._next())
            return f"{left} {grammar.ARITHMETIC[rule]} {right}"
        column = self._column(self._next())
        aggregate, _, distinct = rule.partition(" ")
        return (
            column if rule == COLUMN else f"{aggregate}({'DISTINCT ' if distinct else ''}{column})"
        )

    def _conditions(self) -> str:
        if (operator := self._rule()) == NONE:
            return ""
        text = self._condition(operator)
        for connector in iter(self._rule, STOP):
            text += f" {connector.upper()} {self._condition(self._rule())}"
        return text

    def _condition(self, operator: str) -> str:
        subject = self._expression(self._next())
        if operator in ("in", "not in"):
            operand = f"({self.query()})"
        elif operator == "between":
            operand = f"{self._compared_with(subject)} AND {self._compared_with(subject)}"
        elif operator in ("like", "not like"):
            operand = self._pattern()
        else:
            operand = self._compared_with(subject)
        return f"{subject} {grammar.COMPARISONS.get(operator, operator.upper())} {operand}"

    def _compared_with(self, subject: str) -> str:
        """Beside a column of texts, SQLite would turn the number 1.10 into '1.1'."""
        operand = self._operand()
        is_respelled = is_number(operand) and "." in operand and operand != str(float(operand))
        texts = (self._qualified(c) for c in self.schema.columns if self.schema.types[c] == "text")
        return f"'{operand}'" if is_respelled and subject in texts else operand

    def _pattern(self) -> str:
        operand = self._operand(as_text=True)
        choices = (self._rule(), self._rule()) if self._wildcards else (ANY_TEXT, ANY_TEXT)
        before, after = ("%" if each == ANY_TEXT else "" for each in choices)
        return f"'{before}{operand[1:-1]}{after}'" if operand.startswith("'") else operand

    def _operand(self, as_text: bool = False) -> str:
        match self._next():
            case "subquery":
                return f"({self.query()})"
            case "expression":
                return self._expression(self._next())
            case "span":
                text = self.question.span(int(self._next()), int(self._next()))
                if is_number(text) and not as_text:
                    return text.replace(",", "")
                escaped = text.replace("'", "''")
                return f"'{escaped}'"
        return _UNKNOWN_VALUE

    def _from(self) -> str:
        """The tables that were pointed at, and then any others whose columns were."""
        sources = [
            (self._tables[step], "") if isinstance(step, int) else ("", f"({self.query()})")
            for step in iter(self._next, STOP)
        ]
        named = {table for table, _ in sources}
        sources += [(table, "") for table in dict.fromkeys(self._used[-1]) if table not in named]
        parts: list[str] = []
        earlier: list[tuple[str, str]] = []
        for table, subquery in sources:
            if subquery:
                parts.append(subquery)
                continue
            is_repeat = any(table == other for other, _ in earlier)
            name = quoted(next(self._aliases)) if is_repeat else self._name(table)
            source = f"{self._name(table)} AS {name}" if is_repeat else name
            parts.append(source + self._join_condition(table, name, earlier))
            earlier.append((table, name))
        return " JOIN ".join(parts)

    def _join_condition(self, table: str, name: str, earlier: list[tuple[str, str]]) -> str:
        """By the first key that it shares with the nearest table before it that shares one."""
        for other, other_name in reversed(earlier):
            if pairs := self._first_key(other, table):
                return " ON " + " AND ".join(
                    f"{other_name}.{self._name(theirs)} = {name}.{self._name(ours)}"
                    for theirs, ours in pairs
                )
        return ""

    def _first_key(self, left: str, right: str) -> list[Sequence[str]]:
        """Its pairs of columns, each with that of `left` first."""
        for key in self.schema.foreign_keys:
            pairs = next((each for each in self.schema.composite_keys if key in each), [key])
            tables = [self.schema.columns[column] for column in key]
            if tables == [left, right]:
                return list(pairs)
            if tables == [right, left]:
                return [pair[::-1] for pair in pairs]
        return []
