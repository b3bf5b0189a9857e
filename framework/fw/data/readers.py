"""Reading rows from the file formats that tables come in."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import attrs

from fw.config import UserError
from fw.config.errors import import_extra, summarize

Format = Literal["csv", "tsv", "json", "jsonl", "parquet"]


@attrs.frozen
class Row:
    cells: Mapping[str, Any]
    origin: str
    """The file and line, for error messages."""


def read_text(path: Path) -> str:
    if path.is_dir():
        raise UserError(f"{path} is a folder. Name a file in it.")
    content = path.read_bytes()
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}:{line} is not UTF-8 text. Save the file as UTF-8.") from error


def read_lines(path: Path) -> list[str]:
    """Without their endings. Unlike `splitlines`, it breaks at no form feed or U+2028."""
    lines = re.split(r"\r\n?|\n", read_text(path))
    return lines if lines[-1] else lines[:-1]


def read_rows(
    path: Path, format: Format | None = None, columns: list[str] | None = None, quotes: bool = True
) -> Iterator[Row]:
    """`columns` names the columns of a CSV or TSV file that has no header."""
    name = format or path.suffix.lower().removeprefix(".").replace("ndjson", "jsonl")
    if name in ("csv", "tsv"):
        return _delimited(path, "," if name == "csv" else "\t", columns, quotes)
    if name not in _SELF_DESCRIBING:
        raise UserError(
            f"cannot tell the format of {path} from its name. "
            "Set format to csv, tsv, json, jsonl or parquet."
        )
    if columns:
        raise UserError(f"a {name} file names its own columns. Remove this key.", ".columns")
    return _SELF_DESCRIBING[name](path)


def read_hub(
    path: str, split: str | None = None, subset: str | None = None, revision: str | None = None
) -> Iterator[Row]:
    """One split of a data set that the `datasets` library loads, by hub name or from a folder."""
    datasets = import_extra("datasets", "hub")
    datasets.disable_progress_bars()
    saved = any((Path(path) / name).exists() for name in ("dataset_dict.json", "state.json"))
    wanted = split or "train"
    if saved and (subset or revision):
        raise UserError("a folder that save_to_disk wrote has no subset or revision.")
    try:
        if saved:
            loaded = datasets.load_from_disk(path)
            loaded = loaded[wanted] if isinstance(loaded, dict) else loaded
        else:
            loaded = datasets.load_dataset(path, subset, split=wanted, revision=revision)
    except Exception as error:  # `datasets` has no common base class for its errors
        raise UserError(
            f'cannot load the split "{wanted}" of "{path}" ({summarize(error)})\n'
            "Check the name, subset and split, and the network."
        ) from error
    if split and (Path(path) / "state.json").exists() and str(loaded.split) != split:
        raise UserError(f'{path} holds a single split, and not "{split}". Remove it.', ".split")
    return (Row(row, f"{path}, row {number}") for number, row in enumerate(loaded, 1))


def _delimited(
    path: Path, delimiter: str, columns: list[str] | None, quotes: bool
) -> Iterator[Row]:
    header = columns
    for line, cells in _split_cells(path, delimiter, quotes):
        if not any(cell.strip() for cell in cells):
            continue
        if header is None:
            header = cells
            if repeated := [name for name in header if name and header.count(name) > 1]:
                raise UserError(f'{path}:{line} has two columns named "{repeated[0]}". Rename one.')
        elif len(cells) == len(header):
            yield Row(dict(zip(header, cells, strict=True)), f"{path}:{line}")
        else:
            raise UserError(
                f"{path}:{line} has {len(cells)} cells, but there are {len(header)} columns "
                f"({', '.join(header)}). Put cells that contain {delimiter!r} in double quotes."
            )


def _split_cells(path: Path, delimiter: str, quotes: bool) -> list[tuple[int, list[str]]]:
    """Each record with the line that it starts on."""
    text = read_text(path)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    quoting: Any = csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=delimiter, quoting=quoting, strict=True
    )
    records, line = [], 1
    try:
        for cells in reader:
            if delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
                raise csv.Error("a quoted cell runs on over other rows")
            records.append((line, cells))
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}:{line} has unbalanced quotes ({error}). A cell that starts with a double "
            'quote must end with one, and a quote inside it is written "". '
            "If quotes are ordinary text in this file, set quotes: false."
        ) from error
    return records


def _parse_json(text: str, path: Path, first_line: int, hint: str) -> Any:
    try:
        # Numbers stay as typed: 1.50 must not reach the model as 1.5.
        return json.loads(text, parse_float=Verbatim)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise UserError(f"{path}:{line} is not valid JSON ({error.msg}). {hint}") from error


class Verbatim(float):
    """A number that prints as the file wrote it."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


def _object_row(value: Any, origin: str) -> Row:
    if not isinstance(value, dict):
        raise UserError(f'{origin} is not an object. Write each row as {{"column": "text"}}.')
    return Row(value, origin)


def _json(path: Path) -> Iterator[Row]:
    hint = "For one object a line, set format: 'jsonl'."
    rows = _parse_json(read_text(path), path, 1, hint)
    if not isinstance(rows, list):
        raise UserError(f"{path} must hold a list of objects. {hint}")
    for number, row in enumerate(rows, 1):
        yield _object_row(row, f"{path}, row {number}")


def _json_lines(path: Path) -> Iterator[Row]:
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            value = _parse_json(line, path, number, "Each line must be one whole object.")
            yield _object_row(value, f"{path}:{number}")


def _parquet(path: Path) -> Iterator[Row]:
    parquet = import_extra("pyarrow.parquet", "parquet")
    try:
        rows = (
            row for part in parquet.ParquetFile(path).iter_batches() for row in part.to_pylist()
        )
        for number, row in enumerate(rows, 1):
            yield Row(row, f"{path}, row {number}")
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {path} as Parquet ({summarize(error)})") from error


_SELF_DESCRIBING: dict[str, Callable[[Path], Iterator[Row]]] = {
    "json": _json,
    "jsonl": _json_lines,
    "parquet": _parquet,
}
