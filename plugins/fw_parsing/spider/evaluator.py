"""Scoring predicted SQL as Spider's official evaluator does."""

import sqlite3
from pathlib import Path

import attrs

from fw import Example, UserError, register
from fw.config import Positive
from fw.core import Context
from fw.evaluation import DecodingEvaluator
from fw_parsing.common import percentages
from fw_parsing.spider import execution
from fw_parsing.spider.dataset import gold_error
from fw_parsing.spider.matching import exact_set_match, hardness
from fw_parsing.spider.prompts import sql_of
from fw_parsing.spider.query import Query, parse
from fw_parsing.spider.schema import Schema
from fw_parsing.spider.syntax import Unparsable


class Gold:
    """A gold query, which must parse and run. A prediction that does not is just wrong."""

    def __init__(self, text: str, schema: Schema, origin: str) -> None:
        self.text, self.schema, self.origin = text, schema, origin
        try:
            self.query = parse(text, schema)
        except Unparsable as reason:
            raise gold_error(origin, text, reason) from reason

    def read(self, prediction: str) -> Query | None:
        try:
            return parse(prediction, self.schema)
        except Unparsable:
            return None

    def matches(self, predicted: Query | None) -> bool:
        return predicted is not None and exact_set_match(predicted, self.query, self.schema)

    def rows(self, databases: Path, seconds: float) -> execution.Rows:
        file = execution.database_file(databases, self.schema.database)
        try:
            return execution.execute(file, self.text, seconds)
        except sqlite3.Error as error:
            slow = str(error) == "interrupted"
            reason = f"it runs past the time_limit of {seconds:g} s" if slow else f"{file}: {error}"
            raise gold_error(self.origin, self.text, reason) from error

    def gives_same_rows(self, prediction: str, databases: Path, seconds: float) -> bool:
        expected = self.rows(databases, seconds)
        if (predicted := self.read(prediction)) is None:
            return False
        file = execution.database_file(databases, self.schema.database)
        try:
            rows = execution.execute(file, prediction, seconds, most=len(expected) + 1)
        except sqlite3.Error:
            return False
        ours = execution.by_expression(predicted, self.schema, rows)
        return ours == execution.by_expression(self.query, self.schema, expected)


@register("evaluator", "spider")
@attrs.frozen(kw_only=True)
class SpiderAccuracy(DecodingEvaluator):
    """Exact set match in percent, overall and by hardness, and how many predictions parse.

    Given the folder of `databases`, also execution accuracy, with `time_limit` seconds a query.
    """

    databases: Path | None = None
    """The folder of SQLite files. With it, queries are also scored by executing them."""
    time_limit: Positive = 10.0
    """The seconds that a query may run before it counts as wrong."""

    @property
    def scores(self) -> list[str]:
        names = ["exact_match", "parsed", *(["execution"] if self.databases else [])]
        return [f"{self.prefix}/{name}" for name in names]

    def dry_run(self, context: Context) -> None:
        super().dry_run(context)
        for gold in map(self._gold, context.examples(self.data)):
            if self.databases:
                gold.rows(self.databases, self.time_limit)

    def __call__(self, context: Context) -> dict[str, float]:
        pairs = [
            (self._gold(each), sql_of(context.model, text)) for each, text in self.predict(context)
        ]
        if context.runtime.ranks.is_main:
            lines = "".join(f"{sql or 'select'}\n" for _, sql in pairs)  # none may be blank
            self.file(context).with_suffix(".sql").write_text(lines, encoding="utf-8")
        exact, parsed, executed = [], [], []
        for gold, sql in pairs:
            level, predicted = [hardness(gold.query)], gold.read(sql)
            exact.append((gold.matches(predicted), level))
            parsed.append((predicted is not None, ()))
            if self.databases:
                executed.append((gold.gives_same_rows(sql, self.databases, self.time_limit), level))
        return {
            **percentages(f"{self.prefix}/exact_match", exact),
            **percentages(f"{self.prefix}/parsed", parsed),
            **percentages(f"{self.prefix}/execution", executed),
        }

    def _gold(self, example: Example) -> Gold:
        if "schema" not in example.extra:
            raise UserError(f"data.{self.data} has no schemas. Read it with name: 'spider'.")
        return Gold(example.extra["query"], example.extra["schema"], example.extra["origin"])
