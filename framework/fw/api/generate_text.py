"""Generating from a saved model, for prompts that the user gives."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from fw.api.inference import placed_model
from fw.base.paths import SearchPath
from fw.base.text_files import TextFile
from fw.config import Lazy, UserError, located
from fw.core import Decoder
from fw.core.runs import storage
from fw.core.runs.checkpoints import Choice
from fw.core.runtime.devices import Precision
from fw.data import Row
from fw.data.datasets.table import is_table
from fw.data.readers.formats import format_of, rows_of
from fw.data.readers.rows import normalized
from fw.data.readers.values import as_json
from fw.evaluation.batch_decoding import BATCH_SIZE, Generation, Outputs, Prompt
from fw.tracking.console import show_messages


def generate(
    run: str | os.PathLike[str],
    prompts: Sequence[str] | Path,
    decoder: str | Mapping[str, Any] = "greedy",
    *,
    output: str | os.PathLike[str] | None = None,
    seed: int = 0,
    batch_size: int = BATCH_SIZE,
    stage: str | None = None,
    checkpoint: Choice = "last",
    device: str = "auto",
    task: str | None = None,
    encoding: str | None = None,
    precision: Precision | None = None,
) -> list[dict[str, Any]]:
    """One row for each output, with `prompt`, `output` and `finished`.

    `prompts` may be the `Path` of a table, such as JSON Lines, whose other columns are kept,
    or that of a text file with a prompt on each line.
    Given an `output` file, the rows are written there too, and an interrupted call resumes.
    `precision` defaults to the run's.
    """
    show_messages()
    path = Path(run)
    lazy = Lazy[Decoder]("decoder", decoder, search=SearchPath(run=path)).check()
    if batch_size < 1:
        raise UserError(f"expected at least 1; got {batch_size}.", "--batch-size")
    if output is not None and Path(output).exists():
        raise UserError(f"{output} exists. Name a new file.", "--output")
    rows = _read_prompts(prompts, encoding)
    texts = [row.cells["prompt"] for row in rows]

    def merged(groups: Outputs) -> list[dict[str, Any]]:
        pairs = zip(rows, groups, strict=True)
        return [{**row.cells, **each.row()} for row, group in pairs for each in group]

    with placed_model(path, stage, checkpoint, device, precision) as (model, runtime):
        with model.on_task(task):
            encoded = zip(texts, model.text.encode_prompts(texts), rows, strict=True)
            asked = [Prompt(text, tokens, row.origin, task=task) for text, tokens, row in encoded]
        generation = Generation(model, lazy, asked, runtime, seed, batch_size)
        if output is None:
            return merged(generation.run("generate"))
        return merged(generation.write("generate", Path(output), merged, save=_save))


def _save(path: Path, rows: Iterable[Any]) -> None:
    storage.write_text(path, "".join(as_json(row) + "\n" for row in rows), replace=False)


def _read_prompts(prompts: Sequence[str] | Path, encoding: str | None) -> list[Row]:
    if isinstance(prompts, Path):
        rows = _read_file(TextFile(SearchPath().find(str(prompts)), encoding), encoding)
    else:
        texts = [prompts] if isinstance(prompts, str) else prompts
        rows = [Row({"prompt": text}, f"prompt {number}") for number, text in enumerate(texts, 1)]
    if not rows:
        raise UserError("there are no prompts.")
    for row in rows:
        prompt = row.cells.get("prompt")
        with located(row.origin):
            as_json(row.cells)  # now, and not after all the work
        if not isinstance(prompt, str):
            raise UserError('expected an object such as {"prompt": "some text"}.', row.origin)
        if not prompt.strip():
            raise UserError("the prompt is empty. Give the model a text to go on from.", row.origin)
        if taken := {"output", "finished"} & row.cells.keys():
            raise UserError(
                f'its "{min(taken)}" would be replaced. Rename that column.', row.origin
            )
    return rows


def _read_file(file: TextFile, encoding: str | None) -> list[Row]:
    """A table or, if it is none by its name, its content and its first line, a prompt a line."""
    if format_of(file) in ("csv", "tsv") and not is_table(file.path):
        numbered = enumerate(file.lines(), 1)
        lines = [(number, line.removesuffix("\n")) for number, line in numbered if line.strip()]
        first_cells = re.split(r"[,;\t|]", lines[0][1]) if lines else []
        if not any(normalized(cell.strip(' "')) == "prompt" for cell in first_cells):
            return [Row({"prompt": line}, f"{file.path}:{number}") for number, line in lines]
    return list(rows_of(file, wanted=["prompt"], encoding=encoding))
