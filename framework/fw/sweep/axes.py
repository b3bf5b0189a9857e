"""What a sweep varies, and the trials that it makes of that."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, Self

import attrs

from fw.config import UserError
from fw.config.jsonnet import evaluate_value
from fw.config.secrets import map_texts, redact, scrub

ARGS = "args."
Point = Mapping[str, Any]
"""A value for each axis, by its path."""

_RANGE = re.compile(r"([-+.\deE]*\d)\.\.([-+.\deE]+)(:log)?")
_MAX_NAME_LENGTH = 100


@attrs.frozen
class Axis:
    path: str
    values: Sequence[Any]
    """Of a range, its two ends."""
    is_range: bool = False
    log: bool = False

    @classmethod
    def parse(cls, text: str) -> Self:
        path, _, given = (part.strip() for part in text.partition("="))
        place = f"--vary {path}"
        if ends := _RANGE.fullmatch(given):
            low, high = (evaluate_value(end, place) for end in ends.groups()[:2])
            numbers = not isinstance(low, str) and not isinstance(high, str)
            if not numbers or low >= high or (ends[3] and low <= 0):
                raise UserError("a range runs from low to high, and with :log from above 0.", place)
            return cls(path, [low, high], True, bool(ends[3]))
        if given.startswith("["):
            values = evaluate_value(given, place)
        else:
            words = [word.strip() for word in given.split(",")]
            if any(".." in word and _RANGE.match(word) for word in words):
                raise UserError("a range is LOW..HIGH or LOW..HIGH:log, and stands alone.", place)
            values = [evaluate_value(word, place) for word in words] if all(words) else []
        if not path or not values:
            raise UserError("expected PATH=A,B,C with no value empty, or a Jsonnet list.", place)
        if repeated := [value for value in values if values.count(value) > 1]:
            raise UserError(f"{json.dumps(repeated[0])} is there twice. Remove one.", place)
        return cls(path, values)


def trial_name(point: Point) -> str:
    """The same for the same values, so that a grown grid finds its earlier trials."""
    ends = [path.rpartition(".")[2] for path in point]
    parts = []
    for (path, value), end in zip(point.items(), ends, strict=True):
        value = map_texts(lambda _, text: scrub(text), redact(value, end))
        shown = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        parts.append(f"{end if ends.count(end) == 1 else path}={shown}")
    name = ",".join(parts)
    safe = re.sub(r"[^\w=,.+-]+", "_", name)[:_MAX_NAME_LENGTH]
    return name if safe == name else f"{safe}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def settings(point: Point) -> tuple[list[str], list[str]]:
    """As the values of --config-args, and of --set."""
    args = {path.removeprefix(ARGS): v for path, v in point.items() if path.startswith(ARGS)}
    overrides = [f"{p}={json.dumps(v)}" for p, v in point.items() if not p.startswith(ARGS)]
    return [json.dumps(args)] if args else [], overrides
