"""An example as bytes, and back, without pickle."""

import base64
import json
from array import array
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch

from fw.config import UserError
from fw.core import Example
from fw.data.datasets.fingerprints import UNHASHED_FIELDS, further_fields
from fw.data.readers.values import ClassLabel, Origin

_HEADER_BYTES = 32
_CONTAINERS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}


def pack(example: Example) -> bytes:
    if type(example) is not Example:
        raise UserError(f"the cache holds plain examples, and no {type(example).__name__}.")
    further = further_fields(example)
    further |= {name: value for name in UNHASHED_FIELDS if (value := getattr(example, name))}
    ids = [example.prompt, example.target, example.uncut_prompt or ()]
    texts = [example.prompt_text, example.target_text, example.domain or ""]
    texts.append(json.dumps(_to_json(further)) if further else "")
    parts = [*(array("i", each).tobytes() for each in ids), *(each.encode() for each in texts)]
    return array("i", [example.cut, *map(len, parts)]).tobytes() + b"".join(parts)


def packed_tokens(record: bytes) -> bytes:
    """The ids of its prompt and its target."""
    _, prompt, target, *_ = array("i", record[:_HEADER_BYTES])
    return record[_HEADER_BYTES : _HEADER_BYTES + prompt + target]


def unpack(record: bytes) -> Example:
    cut, *sizes = array("i", record[:_HEADER_BYTES])
    parts = [record[a:b] for a, b in pairwise(accumulate(sizes, initial=_HEADER_BYTES))]
    prompt, target, uncut = (tuple(array("i", each)) for each in parts[:3])
    prompt_text, target_text, domain, further = (each.decode() for each in parts[3:])
    return Example(
        prompt,
        target,
        prompt_text,
        target_text,
        cut=cut,
        uncut_prompt=uncut or None,
        domain=domain or None,
        **(_from_json(json.loads(further)) if further else {}),
    )


def _to_json(value: Any) -> Any:
    """Whatever is not a scalar becomes a pair of its type and its content."""
    if isinstance(value, np.generic):
        return ["scalar", _to_json(np.asarray(value))]
    if isinstance(value, Origin):
        return ["origin", value]
    if value is None or type(value) is int or isinstance(value, bool | float | str):
        return value
    if type(value) in _CONTAINERS.values():
        return [type(value).__name__, list(map(_to_json, value))]
    if isinstance(value, dict):
        return ["dict", [[_to_json(key), _to_json(each)] for key, each in value.items()]]
    if isinstance(value, Example):
        return ["example", _to_json(pack(value))]
    if isinstance(value, ClassLabel):
        return int(value)
    if isinstance(value, bytes):
        return ["bytes", base64.b64encode(value).decode()]
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return ["array", _to_json(safetensors.numpy.save({"": np.asarray(value, order="C")}))]
    if isinstance(value, torch.Tensor):
        return ["tensor", _to_json(safetensors.torch.save({"": value.detach().contiguous()}))]
    raise UserError(
        f"an example holds a {type(value).__name__}, which the cache cannot. Use texts, numbers, "
        "bytes, arrays and tensors, in lists, tuples, sets and dicts."
    )


def _from_json(value: Any) -> Any:
    match value:
        case ["scalar", content]:
            return _from_json(content)[()]
        case ["origin", text]:
            return Origin(text)
        case ["dict", pairs]:
            return {_from_json(key): _from_json(each) for key, each in pairs}
        case ["example", content]:
            return unpack(_from_json(content))
        case ["bytes", text]:
            return base64.b64decode(text)
        case ["array", content]:
            return safetensors.numpy.load(_from_json(content))[""]
        case ["tensor", content]:
            return safetensors.torch.load(_from_json(content))[""]
        case [container, items]:
            return _CONTAINERS[container](map(_from_json, items))
    return value
