"""Labelling a file's rows with a saved classifier or tagger."""

import logging
import os
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import attrs

from fw.api.inference import placed_model, training_data
from fw.api.rows import check_output, read_input, save_rows
from fw.base.paths import SearchPath
from fw.base.text_files import TextFile, uncompressed_suffix
from fw.config import UserError
from fw.core.runs.checkpoints import Choice
from fw.core.runs.plain_values import listed
from fw.core.runtime.devices import Precision
from fw.data import Row
from fw.data.datasets.conll import is_conll
from fw.data.datasets.row_texts import Templates, encode
from fw.data.datasets.template import columns_in
from fw.data.datasets.token_cache import in_groups
from fw.data.readers.conll import may_be_word, read_sentences
from fw.data.readers.formats import format_of, read_rows
from fw.evaluation.predicting import label_model, predict_labels
from fw.tracking.console import show_messages

log = logging.getLogger(__name__)

_LINES_LOOKED_AT = 500
_READING = ("format", "columns", "quotes", "delimiter", "sheet")


def predict(
    run: str | os.PathLike[str],
    rows: Sequence[str | Mapping[str, Any]] | Path,
    *,
    output: str | os.PathLike[str] | None = None,
    prompt: str | None = None,
    pair: str | None = None,
    max_length: int | None = None,
    batch_size: int = 64,
    stage: str | None = None,
    checkpoint: Choice = None,
    device: str = "auto",
    encoding: str | None = None,
    precision: Precision | None = None,
) -> list[dict[str, Any]]:
    """Each row, with its `label` and `score`. A tagger gives lists, with an entry for each word.

    `rows` may be the `Path` of a table, of a CoNLL file, or of a file with a text on each line.
    The templates `prompt` and `pair` default to those of training, or else to the column `text`.
    A text over `max_length`, which defaults to that of training, is cut, and its row gets `cut`.
    Given an `output` file, the rows are written there too, as JSON Lines.
    """
    show_messages()
    check_output(output, batch_size)
    trained = training_data(run, stage, checkpoint)
    default = "{words}" if trained.get("name") == "conll" else "{text}"
    templates = Templates(
        prompt=prompt or trained.get("prompt") or default, pair=pair or trained.get("pair")
    )
    defaults = (trained.get("defaults") or {}).items()
    templates = attrs.evolve(
        templates, defaults={k: v for k, v in defaults if k in templates.names}
    )
    table = _read(rows, templates, trained, encoding)
    if templates.prompt == "{words}":  # so that they line up with their tags
        table = list(map(_with_listed_words, table))
    texts = list(templates.texts(table))
    with placed_model(run, stage, checkpoint, device, precision) as (loaded, runtime):
        model = label_model(loaded)
        limit = max_length or (
            None if trained.get("name") == "conll" else trained.get("max_length")
        )
        examples = [each for group in in_groups(texts) for each in encode(model, group, limit)]
        if (cut := [example.where for example in examples if example.cut]) and not limit:
            raise UserError(
                f"{len(cut)} texts are over the model's {model.text.max_length} tokens, first "
                f"{cut[0]}. To label them by their beginnings, give that length.",
                "--max-length",
            )
        predictions = predict_labels(model, examples, runtime, batch_size, "predict")
    added = ["label", "score", *(["cut"] if cut else [])]
    for name in added:
        if any(name in row.cells for row in table):
            log.info('The input\'s own "%s" is kept as "original_%s".', name, name)
    results = [
        _renamed(row, added)
        | {"label": each.label, "score": each.score}
        | ({"cut": True} if example.cut else {})
        for row, example, each in zip(table, examples, predictions, strict=True)
    ]
    if output is not None:
        save_rows(Path(output), results)
    return results


def _with_listed_words(row: Row) -> Row:
    words = row["words"]
    return Row({**row.cells, "words": words.split()}, row.origin) if isinstance(words, str) else row


def _renamed(row: Row, added: Sequence[str]) -> dict[str, Any]:
    for name in added:
        if name in row.cells and f"original_{name}" in row.cells:
            raise UserError(f'its "{name}" would be replaced. Rename that column.', row.origin)
    return {f"original_{name}" if name in added else name: cell for name, cell in row.cells.items()}


def _read(
    rows: Sequence[str | Mapping[str, Any]] | Path,
    templates: Templates,
    trained: Mapping[str, Any],
    encoding: str | None,
) -> list[Row]:
    [column, *_] = columns_in(templates.prompt) or ["text"]
    if isinstance(rows, Path):
        table = _read_file(SearchPath().find(str(rows)), column, templates, trained, encoding)
    else:
        given = [rows] if isinstance(rows, str) else listed(rows)
        cells = ({column: each} if isinstance(each, str) else dict(each) for each in given)
        table = [Row(each, f"row {number}") for number, each in enumerate(cells, 1)]
    if not table:
        raise UserError("there are no rows.")
    return table


def _read_file(
    path: Path, column: str, templates: Templates, trained: Mapping[str, Any], encoding: str | None
) -> list[Row]:
    """A file with the suffix of the training data's is read as that was."""
    first = trained.get("path", "")
    first = first[0] if isinstance(first, list) else first
    name = first.get("file") or first["url"] if isinstance(first, dict) else first
    is_alike = uncompressed_suffix(Path(name)) == uncompressed_suffix(path)
    if trained.get("name") == "conll" and _has_word_a_line(path, encoding):
        log.info("%s: read as CoNLL, with a word on each line.", path.name)
        return list(read_sentences(path, trained.get("word_column", 0), None, encoding))
    options = {key: trained[key] for key in _READING if is_alike and trained.get(key) is not None}
    if options and trained["name"] == "table":
        return list(read_rows(path, wanted=templates.names, encoding=encoding, **options))
    return read_input(TextFile(path, encoding), column, templates.names, encoding)


def _has_word_a_line(path: Path, encoding: str | None) -> bool:
    """Such files have any name. Unlike running text, their lines all have as many cells."""
    if is_conll(path) and uncompressed_suffix(path) not in (".txt", ".tsv"):
        return True
    if format_of(file := TextFile(path, encoding)) != "tsv":
        return False
    lines = list(islice(file.lines(), _LINES_LOOKED_AT))
    words = [line for line in lines if line.strip() and may_be_word(line)]
    widths = {len(line.split("\t") if "\t" in line else line.split()) for line in words}
    has_sentences = any(not line.strip() for line in lines)
    return len(widths) == 1 and len(words) > 1 and has_sentences
