"""Where the model `sql_parser` differs from those that read and write text."""

from collections.abc import Sequence
from pathlib import Path

from fw import Model
from fw_parsing.spider import spelling
from fw_parsing.spider.database import columns_with_words
from fw_parsing.spider.schema import Schema
from fw_parsing.sql.linking import may_be_value
from fw_parsing.sql.question import Question
from fw_parsing.sql.text import SqlFormat


def has_grammar(model: Model) -> bool:
    return isinstance(model.text, SqlFormat)


def sql_of(model: Model, output: str) -> str:
    return output if has_grammar(model) else spelling.as_sql(output)


def parser_prompts(
    model: Model, questions: Sequence[str], schema: Schema, cells_in: Path | None
) -> list[str]:
    """For a `sql_parser`. Words are linked to the columns that have them in the file `cells_in`."""
    assert isinstance(model.text, SqlFormat)
    splitter = model.text.splitter
    words = [list(filter(may_be_value, splitter.terms(question))) for question in questions]
    found = columns_with_words(cells_in, schema, set().union(*words), splitter) if cells_in else {}
    return [
        Question(question, schema, {word: found[word] for word in own if word in found}).as_prompt()
        for question, own in zip(questions, words, strict=True)
    ]
