"""The input and output files of `fw generate` and `fw predict`."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from fw.base.text_files import TextFile
from fw.config import UserError
from fw.core.runs import storage
from fw.data import Row
from fw.data.datasets.table import is_table
from fw.data.readers.formats import format_of, rows_of
from fw.data.readers.rows import normalized
from fw.data.readers.values import as_json


def check_output(output: str | os.PathLike[str] | None, batch_size: int) -> None:
    if batch_size < 1:
        raise UserError(f"expected at least 1; got {batch_size}.", "--batch-size")
    if output is not None and Path(output).exists():
        raise UserError(f"{output} exists. Name a new file.", "--output")


def save_rows(path: Path, rows: Iterable[Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    storage.write_text(path, "".join(as_json(row) + "\n" for row in rows), replace=False)


def read_input(
    file: TextFile, column: str, wanted: Sequence[str], encoding: str | None
) -> list[Row]:
    """A table or, if it is none by its name, its content and its first line, `column` by line."""
    if format_of(file) in ("csv", "tsv") and not is_table(file.path):
        numbered = enumerate(file.lines(), 1)
        lines = [(number, line.removesuffix("\n")) for number, line in numbered if line.strip()]
        first_cells = re.split(r"[,;\t|]", lines[0][1]) if lines else []
        if not any(normalized(cell.strip(' "')) == normalized(column) for cell in first_cells):
            return [Row({column: line}, f"{file.path}:{number}") for number, line in lines]
    return list(rows_of(file, wanted=wanted, encoding=encoding))
