"""Data that an experiment is given as Python objects.

Each table becomes a file that is named by its content, and the config gets that name. So it is
read, fingerprinted and compared as any other file is, and the run keeps a copy. That has
only the columns that are read, since the others may be private.
"""

import json
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import attrs

from fw.base.downloads import PublicFile
from fw.base.errors import import_extra
from fw.base.paths import IN_MEMORY, file_sha256, scratch_folder
from fw.config import Lazy, UserError
from fw.config.construct import Reference, walk
from fw.core.runs import storage
from fw.core.runs.plain_values import is_data_frame, is_instance, is_list_of_rows, plain, plain_rows
from fw.data.datasets.used_columns import used_columns
from fw.experiment.plan import Plan


def as_json(config: Any, place: str = "") -> Any:
    """With a file's name in the place of each table."""
    return plain(config, place, _replace_table)


def _replace_table(value: Any, place: str) -> Any:
    if is_instance(value, "datasets", "DatasetDict"):
        raise UserError(f"give one of its splits: {', '.join(value)}.", place)
    if is_instance(value, "datasets", "IterableDataset"):
        raise UserError("a stream has no end. Give list(stream.take(N)).", place)
    keys = place.split(".")
    if keys[0] == "data" and isinstance(value, Mapping) and {"name", "path"} <= value.keys():
        return _with_used_columns(value, place)
    is_data_set = keys[0] == "data" and len(keys) > 1 and (len(keys) == 2 or keys[-2] == "parts")
    takes_rows = is_data_set or (keys[0] == "data" and keys[-1] == "path")
    is_dataset = is_instance(value, "datasets", "Dataset")
    if is_dataset and value.format["type"] == "custom":  # a file would not have its transform
        value, is_dataset, takes_rows = list(value), False, True
    has_columns = isinstance(value, Mapping) and all(isinstance(v, list) for v in value.values())
    if keys[0] == "data" and keys[-1] == "path" and has_columns and value:
        raise UserError("give a dict for each row, or make a DataFrame of these columns.", place)
    if not (is_dataset or is_data_frame(value) or (takes_rows and _has_rows(value))):
        return value
    if not len(value):
        raise UserError("it has no rows.", place)
    table = value if is_dataset else plain_rows(value, place)
    if not is_data_set:
        return _write(table)
    config = {"path": _write(table), **_by_columns(_columns(table), place)}
    return _with_used_columns(config, place)


def _columns(table: Any) -> list[str]:
    if isinstance(table, list):
        return list(dict.fromkeys(str(column) for row in table for column in row))
    return list(table.column_names)


def _write(table: Any) -> str:
    """Takes a list of rows or a `datasets.Dataset`, and returns the path for a config."""
    folder = Path(scratch_folder().name) / IN_MEMORY
    folder.mkdir(exist_ok=True)
    if isinstance(table, list):
        file = folder / "new.jsonl"
        file.write_text("".join(json.dumps(row) + "\n" for row in table), encoding="utf-8")
    else:  # Parquet keeps the names of its classes
        table.to_parquet(file := folder / "new.parquet")
    return f"{IN_MEMORY}/{file.replace(file.with_stem(file_sha256(file)[:16])).name}"


def _with_used_columns(config: Mapping[str, Any], place: str) -> dict[str, Any]:
    """By way of the whole table's file, since an override is written before its config is known."""
    written = {key: as_json(each, f"{place}.{key}") for key, each in config.items()}

    def narrowed(path: Any) -> Any:
        if isinstance(path, list):
            return list(map(narrowed, path))
        file = Path(scratch_folder().name, str(path))
        if not (str(path).startswith(f"{IN_MEMORY}/") and file.is_file()):
            return path
        dataset = Lazy[Any]("dataset", written, place)
        if file.suffix == ".parquet":
            arrow = import_extra("pyarrow.parquet", "parquet").read_table(file)
            table = import_extra("datasets", "hub").Dataset(arrow)
            used = used_columns(dataset, _columns(table))
            return path if used == _columns(table) else _write(table.select_columns(used))
        rows = list(map(json.loads, file.read_bytes().splitlines()))
        used = used_columns(dataset, _columns(rows))
        return _write([{name: cell for name, cell in row.items() if name in used} for row in rows])

    return written | {"path": narrowed(written["path"])}


def _has_rows(value: Any) -> bool:
    """A list of files to download is a list of dicts too."""
    keys = attrs.fields_dict(PublicFile).keys()
    return is_list_of_rows(value) and not any(
        {"url", "sha256"} <= row.keys() <= keys for row in value
    )


def _by_columns(columns: Collection[str], place: str) -> Mapping[str, str]:
    """The data set for a table that is given alone, which must have conventional columns."""
    if {"chosen", "rejected"} <= set(columns):
        return {"name": "preferences"}
    if "messages" in columns:
        return {"name": "chat"}
    text = "prompt" if "label" in columns else "target"
    roles = {"prompt": "prompt", "target": "target", "completion": "target", "label": "label"}
    found = [
        (role, f"{{{name}}}") for name, role in (roles | {"text": text}).items() if name in columns
    ]
    if len(found) != len(columns) or len(dict(found)) != len(found):
        raise UserError(
            f"say what the columns {', '.join(sorted(map(str, columns)))} are for, as in "
            '{"name": "table", "path": rows, "prompt": "{question}", "target": " {answer}"}.',
            place,
        )
    return {"name": "table", **dict(found)}


def keep_in_run(plan: Plan, run: Path) -> bool:
    """Returns whether there was anything new to keep."""
    is_new = False
    configs = [*plan.data.values(), *(planned.config for planned in plan.stages)]
    references = (part for part in walk(configs) if isinstance(part, Reference))
    for reference in references:
        name = Path(str(reference.value))
        if name.parent == Path(IN_MEMORY) and not (kept := run / name).exists():
            kept.parent.mkdir(exist_ok=True)
            shutil.copyfile(reference.resolve(), storage.partial_path(kept))
            storage.partial_path(kept).replace(kept)
            is_new = True
    return is_new
