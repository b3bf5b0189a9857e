"""Reading Spider's questions and queries."""

import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from itertools import islice
from pathlib import Path

import attrs

from fw import Example, Model, UserError, register
from fw.config import Count, suggest
from fw.data import Row, read_rows
from fw_parsing.common import Pair, Pairs, encode_pairs, text_of
from fw_parsing.spider import execution, spelling
from fw_parsing.spider.prompts import has_grammar, parser_prompts
from fw_parsing.spider.schema import Schema, read_schemas
from fw_parsing.spider.syntax import Unparsable
from fw_parsing.sql import grammar

log = logging.getLogger("fw.parsing")


@register("dataset", "spider")
class Spider(Pairs):
    """A Spider file, with the schemas of its `tables.json`. The database is the domain.

    `question` is the key of the questions. `only` keeps the given databases, `without` leaves them
    out, and `max_columns` leaves out larger ones. `links` marks the names that a question mentions.
    `types` and `keys` add those to a text prompt. With the folder of `databases`, a `sql_parser`
    links words to the columns whose cells have them. `encoding` is the text encoding of both files.

    Args:
        path: A published file of questions and queries.
        tables: The file `tables.json`, which has the schemas.
        question: The key under which the file has its questions.
        links: Whether a text prompt marks the names that the question mentions.
        only: The databases to keep. By default all are.
        without: The databases to leave out.
        max_columns: A database with more columns is left out.
        types: Whether a text prompt gives each column's type.
        keys: Whether a text prompt gives the primary and the foreign keys.
        databases: The folder of SQLite files, with which a `sql_parser` links words to cells.
    """

    def __init__(
        self,
        path: Path,
        tables: Path,
        question: str = "question",
        links: bool = True,
        only: Sequence[str] | None = None,
        without: Sequence[str] = (),
        max_columns: Count | None = None,
        limit: Count | None = None,
        encoding: str | None = None,
        types: bool = False,
        keys: bool = False,
        databases: Path | None = None,
        max_length: Count | None = None,
    ) -> None:
        self._links, self._databases = links, databases
        schemas = read_schemas(tables, encoding)
        rows = list(read_rows(path, "json", encoding=encoding))
        questions = Counter(text_of(row, "db_id") for row in rows)
        wanted = _chosen_databases(path, questions, only, without)
        sizes = {name: schemas[name].size for name in wanted if name in schemas}
        if large := sorted(n for n, size in sizes.items() if max_columns and size > max_columns):
            log.info(
                "%s: leaving out the %d questions on %s, for having over %d columns.",
                path.name,
                sum(questions[name] for name in large),
                ", ".join(large),
                max_columns,
            )
        wanted -= set(large)
        kept = (row for row in rows if text_of(row, "db_id") in wanted)
        targets: dict[str, str] = {}  # most queries occur twice
        pairs = []
        for row in islice(kept, limit):
            schema, query = _schema_of(row, schemas, tables), text_of(row, "query")
            try:
                targets[query] = targets.get(query) or spelling.target(query)
            except Unparsable as reason:
                raise gold_error(row.origin, query, reason) from reason
            asked = _question_of(row, question)
            prompt = spelling.prompt(asked, schema, links, types, keys)
            extra = {"query": query, "schema": schema, "origin": row.origin}
            extra["question"] = asked
            pairs.append(Pair(prompt, targets[query], schema.database, extra))
        super().__init__(pairs, max_length)

    def examples(self, model: Model) -> list[Example]:
        if not has_grammar(model):
            if self._databases:
                raise UserError(
                    "only the model 'sql_parser' links values. Remove it.", ".databases"
                )
            return super().examples(model)
        if not self._links:
            raise UserError("for a sql_parser, give the model linking: false instead.", ".links")
        pairs = [
            attrs.evolve(pair, prompt=prompt, target=pair.extra["query"])
            for pair, prompt in zip(self.pairs, self._parser_prompts(model), strict=True)
        ]
        examples = encode_pairs(model, pairs, self.max_length)
        if lacking := [each.extra for each in examples if "inexpressible" in each.extra]:
            log.warning(
                "The grammar cannot express %d of %d queries, so those are not trained on. "
                "The first is %s: %s.",
                len(lacking),
                len(examples),
                lacking[0]["origin"],
                lacking[0]["inexpressible"],
            )
        if blind := [each for each in examples if grammar.RULE_IDS["unknown"] in each.target]:
            log.info(
                "%d of %d queries have a value that is not in the question, and is written as 1. "
                "The first is %s.",
                len(blind),
                len(examples),
                blind[0].extra["origin"],
            )
        return examples

    def _parser_prompts(self, model: Model) -> list[str]:
        rows_of: dict[Schema, list[int]] = defaultdict(list)
        for row, pair in enumerate(self.pairs):
            rows_of[pair.extra["schema"]].append(row)
        files = self._database_files([schema.database for schema in rows_of])
        prompts: dict[int, str] = {}
        for schema, rows in rows_of.items():
            questions = [self.pairs[row].extra["question"] for row in rows]
            own = parser_prompts(model, questions, schema, files.get(schema.database))
            prompts.update(zip(rows, own, strict=True))
        return [prompts[row] for row in range(len(self.pairs))]

    def _database_files(self, names: Sequence[str]) -> dict[str, Path]:
        if self._databases is None:
            return {}
        files = {name: execution.database_path(self._databases, name) for name in names}
        if missing := [name for name, file in files.items() if not file.is_file()]:
            raise UserError(
                f"{len(missing)} of {len(names)} databases are missing, such as "
                f"{files[missing[0]]}. Add them, list them in without, or remove this key.",
                ".databases",
            )
        return files


def _chosen_databases(
    path: Path, present: Collection[str], only: Sequence[str] | None, without: Sequence[str]
) -> set[str]:
    for key, names in (("only", only or ()), ("without", without)):
        if unknown := [name for name in names if name not in present]:
            problem = f'{path.name} has no database "{unknown[0]}".'
            raise UserError(f"{problem} {suggest(unknown[0], present)}", f".{key}")
    return set(present if only is None else only) - set(without)


def _question_of(row: Row, key: str) -> str:
    if key not in row.cells:
        raise UserError(f'{row.origin} has no "{key}". {suggest(key, row.cells)}', ".question")
    return text_of(row, key)


def _schema_of(row: Row, schemas: dict[str, Schema], tables: Path) -> Schema:
    if (name := text_of(row, "db_id")) not in schemas:
        raise UserError(
            f'{row.origin} is on the database "{name}", which {tables} does not describe. '
            + suggest(name, schemas)
        )
    return schemas[name]


def gold_error(origin: str, query: str, reason: object) -> UserError:
    return UserError(
        f"{origin} has a gold query that cannot be used: {reason}. Correct it, or remove the row."
        f"\n{query}"
    )
