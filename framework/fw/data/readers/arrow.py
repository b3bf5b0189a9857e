"""Rows of Parquet files and of `datasets`, whose schema knows more than their Python values do."""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from fw.base.errors import import_extra, summarize
from fw.base.text_files import TextFile
from fw.config import UserError
from fw.data.readers.values import ClassLabel, Float16, Float32

_ROWS_AT_ONCE = 256

Convert = Callable[[Any], Any]


def parquet_rows(file: TextFile) -> Iterator[dict[str, Any]]:
    parquet = import_extra("pyarrow.parquet", "parquet")
    with file.binary() as stream:
        try:
            table = parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
            parts = table.iter_batches(_ROWS_AT_ONCE)
            yield from typed_rows((row for p in parts for row in p.to_pylist()), table.schema_arrow)
        except (OSError, ValueError) as error:
            raise UserError(f"cannot read {file.path} as Parquet ({summarize(error)})") from error


def typed_rows(rows: Iterable[dict[str, Any]], schema: Any) -> Iterable[dict[str, Any]]:
    """`datasets` keeps the names of classes in the schema's metadata, in Parquet files too."""
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    convert = _for_fields(schema, metadata.get("info", {}).get("features", {}))
    return map(convert, rows) if convert else rows


def _for_fields(fields: Iterable[Any], features: Any) -> Convert | None:
    if features.get("_type") == "Sequence":  # of objects, which is stored as an object of lists
        features = {name: [each] for name, each in features["feature"].items()}
    found = {each.name: _for_type(each.type, features.get(each.name, {})) for each in fields}
    converters = {name: convert for name, convert in found.items() if convert}

    def convert(cells: Any) -> Any:
        if not isinstance(cells, dict):  # null, or decoded by `datasets`
            return cells
        return cells | {name: converters[name](cells[name]) for name in converters.keys() & cells}

    return convert if converters else None


def _for_type(kind: Any, feature: Any) -> Convert | None:
    from pyarrow import types

    if types.is_struct(kind):
        return _for_fields(kind, feature)
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        inner = feature[0] if isinstance(feature, list) else feature.get("feature", {})
        if convert := _for_type(kind.value_type, inner):
            return lambda items: list(map(convert, items)) if isinstance(items, list) else items
    elif types.is_float32(kind) or types.is_float16(kind):
        narrow = Float32 if types.is_float32(kind) else Float16
        return lambda value: None if value is None else narrow(value)
    elif types.is_integer(kind) and feature.get("_type") == "ClassLabel":
        labels = {-1: ClassLabel(-1)}
        for number, name in enumerate(feature["names"]):
            labels[number] = ClassLabel(number)
            labels[number].name, labels[number].classes = name, feature["names"]
        return lambda number: labels.get(number, number)
    return None
