"""Turning what a Python user holds into values that JSON can hold."""

import datetime
import math
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from fw.config import UserError


def is_instance(value: object, module: str, name: str) -> bool:
    """For a library that need not be installed. Whoever has such a value has imported it."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def is_data_frame(value: object) -> bool:
    return is_instance(value, "pandas", "DataFrame")


def is_list_of_rows(value: object) -> bool:
    is_list = isinstance(value, list | tuple)
    return is_list and bool(value) and all(isinstance(row, Mapping) for row in value)  # type: ignore[attr-defined]


def plain(value: Any, place: str, convert: Callable[[Any, str], Any] | None = None) -> Any:
    """Raises an error with the place of anything that has no JSON form.

    `convert` is given each value and its place first, and may return another.
    """
    value = convert(value, place) if convert else value
    if isinstance(value, np.generic | np.ndarray | torch.Tensor):
        return plain(value.tolist(), place, convert)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        for key in value:
            if not (key is None or isinstance(key, str | int | float)):
                raise UserError(f"the key {key!r} is not a string. Make it one.", place)
        return {key: plain(each, _inside(place, key), convert) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [plain(each, _inside(place, index), convert) for index, each in enumerate(value)]
    if isinstance(value, float) and math.isnan(value):
        raise UserError("JSON cannot hold NaN. Give a number, or None.", place)
    if value is None or isinstance(value, str | int | float):
        return value
    advice = "Use numbers, strings, lists and dicts"
    if callable(value):
        advice = "Register it with fw.register, and give its name"
    raise UserError(f"JSON cannot hold a {type(value).__name__}. {advice}.", place)


def plain_rows(table: Any, place: str) -> list[dict[str, Any]]:
    """Of a DataFrame or a list of dicts. A missing value becomes None, and a date its ISO text."""
    if is_data_frame(table):
        is_named = any(name is not None for name in table.index.names)
        says_something = is_named or table.index.inferred_type not in ("integer", "empty")
        if says_something and not any(name in table.columns for name in table.index.names):
            table = table.reset_index()
        if repeated := list(table.columns[table.columns.duplicated()]):
            raise UserError(f'two columns are named "{repeated[0]}". Rename one.', place)
        # By way of text, so that 0.1 does not become 0.10000000149011612.
        narrow = table.select_dtypes(["float32", "float16"]).columns
        table = table.astype(dict.fromkeys(narrow, str)).astype(dict.fromkeys(narrow, float))
        table = table.to_dict("records")
    rows: list[dict[str, Any]] = plain(table, place, _cell)
    return rows


def listed(items: Any) -> Any:
    """Going through a DataFrame would give the names of its columns, so it becomes its rows."""
    return plain_rows(items, "the DataFrame") if is_data_frame(items) else items


def _cell(value: Any, place: str) -> Any:
    pandas = sys.modules.get("pandas")
    if pandas and (value is pandas.NA or value is pandas.NaT):
        return None
    if isinstance(value, float) and math.isnan(value):
        return None
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else value


def _inside(place: str, key: object) -> str:
    return f"{place}.{key}" if place else str(key)
