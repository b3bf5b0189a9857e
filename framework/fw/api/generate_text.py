"""Generating from a saved model, for prompts that the user gives."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fw.api.inference import placed_model
from fw.api.rows import check_output, read_input, save_rows
from fw.base.paths import SearchPath
from fw.base.text_files import TextFile
from fw.config import Lazy, UserError, located
from fw.core import Decoder
from fw.core.labels import check_generates
from fw.core.runs.checkpoints import Choice
from fw.core.runtime.devices import Precision
from fw.data import Row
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
    check_output(output, batch_size)
    rows = _read_prompts(prompts, encoding)
    texts = [row.cells["prompt"] for row in rows]

    def merged(groups: Outputs) -> list[dict[str, Any]]:
        pairs = zip(rows, groups, strict=True)
        return [{**row.cells, **each.row()} for row, group in pairs for each in group]

    with placed_model(path, stage, checkpoint, device, precision) as (model, runtime):
        check_generates(model)
        with model.on_task(task):
            encoded = zip(texts, model.text.encode_prompts(texts), rows, strict=True)
            asked = [Prompt(text, tokens, row.origin, task=task) for text, tokens, row in encoded]
        generation = Generation(model, lazy, asked, runtime, seed, batch_size)
        if output is None:
            return merged(generation.run("generate"))
        return merged(generation.write("generate", Path(output), merged, save=save_rows))


def _read_prompts(prompts: Sequence[str] | Path, encoding: str | None) -> list[Row]:
    if isinstance(prompts, Path):
        rows = read_input(
            TextFile(SearchPath().find(str(prompts)), encoding), "prompt", ["prompt"], encoding
        )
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
