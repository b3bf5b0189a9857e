"""WikiSQL (Zhong, Xiong and Socher, 2017): a question about one table, and its query."""

import re
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import attrs

from fw import UserError, register
from fw.config import Count
from fw.core import Context
from fw.data import Row, parsed_cell, read_rows
from fw.evaluation import DecodingEvaluator, mean_score
from fw_continual.corpora import Corpus, Pair

_AGGREGATES = dict(enumerate(["", "MAX", "MIN", "COUNT", "SUM", "AVG"]))
_OPERATORS = dict(enumerate("=><"))
_ENDING = re.compile(r"\.\w+(\.(gz|bz2|xz|zst|zip))?$", flags=re.IGNORECASE)
_OPERATOR = re.compile(" ([=><]) ")
_QUERY = re.compile(
    r"SELECT (?:(MAX|MIN|COUNT|SUM|AVG)\((.*?)\)|(.*?))(?: WHERE (.*))?", flags=re.DOTALL
)


@register("dataset", "wikisql")
class WikiSql(Corpus):
    """A WikiSQL file. A prompt is a question and its table's columns, and the target is the query.

    That is written as `SELECT COUNT(Player) WHERE No. > 3 AND Position = Guard`.

    Args:
        path: One of the published files of questions, such as `dev.jsonl`.
        tables: The file of their tables. By default it is beside them, such as `dev.tables.jsonl`.
            Questions that have their own `table`, as on the hub, need none.
        limit: Only this many of the first questions are kept.
        max_length: A longer example is cut. By default, one over the model's limit is an error.
        encoding: The files' text encoding, such as `cp1252`, if it is not Unicode.
    """

    def __init__(
        self,
        path: Path,
        tables: Path | None = None,
        limit: Count | None = None,
        max_length: Count | None = None,
        encoding: str | None = None,
    ) -> None:
        rows = list(islice(read_rows(path, encoding=encoding), limit))
        if all(isinstance(_own_table(row), dict) for row in rows):
            headers = list(map(_header, rows))
        else:
            headers = _headers_in(tables or _tables_beside(path), rows, encoding)
        super().__init__(path, list(map(_pair, rows, headers)), max_length)


def _tables_beside(path: Path) -> Path:
    """Such as dev.tables.jsonl.gz for dev.jsonl.gz, or else the published dev.tables.jsonl."""
    name = _ENDING.sub("", path.name)
    for ending in (path.name.removeprefix(name), ".jsonl"):
        if (file := path.with_name(f"{name}.tables{ending}")).exists():
            return file
    raise UserError(f"{file} does not exist. Name the file of the tables.", ".tables")


def _headers_in(file: Path, rows: Sequence[Row], encoding: str | None) -> list[Sequence[str]]:
    by_id = {each["id"]: each for each in read_rows(file, encoding=encoding)}
    for row in rows:
        if row["table_id"] not in by_id:
            raise UserError(f"{row.origin} is about a table that {file} lacks.", ".tables")
    return [_header(by_id[row["table_id"]]) for row in rows]


def _own_table(row: Row) -> Any:
    return parsed_cell(row, "table") if "table" in row.cells else None


def _header(row: Row) -> Sequence[str]:
    """Of a table, or of a question that has its own."""
    table = _own_table(row)
    header = table.get("header") if isinstance(table, dict) else parsed_cell(row, "header")
    if not isinstance(header, list):
        raise UserError(f"{row.origin} needs a list of the columns' names as its table's header.")
    return header


def _pair(row: Row, header: Sequence[str]) -> Pair:
    if not (isinstance(question := row["question"], str) and question.strip()):
        raise UserError(f"{row.origin} needs a text as its question.")
    try:
        prompt = f"{question.strip()} Columns: {' | '.join(header)}"
        return Pair(prompt, write_query(parsed_cell(row, "sql"), header))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"{row.origin} is no WikiSQL question ({type(error).__name__}: {error}). Its sql needs "
            f"sel, agg and conds, with columns from 0 to {len(header) - 1}, aggregates from 0 to "
            f"{max(_AGGREGATES)} and operators from 0 to {max(_OPERATORS)}."
        ) from error


def write_query(sql: Mapping[str, Any], header: Sequence[str]) -> str:
    columns = dict(enumerate(header))  # so that a negative number is no column
    selected, aggregate = columns[sql["sel"]], _AGGREGATES[sql["agg"]]
    query = f"SELECT {aggregate}({selected})" if aggregate else f"SELECT {selected}"
    given, conditions = sql["conds"], []
    if isinstance(given, Mapping):  # the hub has a list for each part
        given = zip(given["column_index"], given["operator_index"], given["condition"], strict=True)
    for column, operator, value in given:
        if value is None:
            raise ValueError("a condition has no value")
        conditions.append(f"{columns[column]} {_OPERATORS[operator]} {value}")
    return f"{query} WHERE {' AND '.join(conditions)}" if conditions else query


def is_right(output: str, target: str) -> bool:
    """Only the target tells where a condition ends, since a value may hold an "and"."""
    if not (gold := _QUERY.fullmatch(target.strip())):
        return False
    aggregate, aggregated, plain, where = gold.groups()
    selected = _spaced(aggregate, "(", aggregated, ")") if aggregate else _spaced(plain)
    conditions = {_spaced(*_OPERATOR.split(c, 1)) for c in where.split(" AND ")} if where else set()
    pattern, either = rf"select\s+{selected}", "|".join(f"({each})" for each in conditions)
    if conditions:
        pattern += rf"\s+where\s+(?:(?:{either})(?:\s+and\s+(?=\S)|\Z))+"
    match = re.fullmatch(pattern, output.strip().lower())
    return match is not None and all(match.groups())


def _spaced(*parts: str) -> str:
    """A pattern for them in lower case, with any spaces or none between."""
    return r"\s*".join(re.escape(each.strip().lower()) for each in parts)


@register("evaluator", "wikisql")
@attrs.frozen(kw_only=True)
class WikiSqlAccuracy(DecodingEvaluator):
    """The official logical-form accuracy, as a percentage.

    A query is right if its column, its aggregate and its conditions, in any order, are right.
    Case does not count, nor do the spaces round its keywords and operators.
    """

    @property
    def scores(self) -> list[str]:
        return [f"{self.prefix}/logical_form"]

    def dry_run(self, context: Context) -> None:
        super().dry_run(context)
        if not all(_QUERY.fullmatch(e.target_text.strip()) for e in context.examples(self.data)):
            raise UserError(f"data.{self.data} must have queries. Read it with name: 'wikisql'.")

    def __call__(self, context: Context) -> dict[str, float]:
        marks = [
            100 * is_right(output, example.target_text) for example, output in self.predict(context)
        ]
        return {self.scores[0]: mean_score(marks)}
