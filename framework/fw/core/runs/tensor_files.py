"""Writing tensors to a safetensors file, without ever holding a second copy of them all.

Shards are gathered one tensor at a time, so there is one format for any number of ranks.
"""

import functools
import json
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch.distributed.tensor import DTensor

from fw.core.runtime import paging, shards

_LENGTH_BYTES = 8


@functools.cache
def _type_name(dtype: torch.dtype) -> str:
    content = safetensors.torch.save({"": torch.empty(0, dtype=dtype, device="cpu")})
    return str(json.loads(content[_LENGTH_BYTES:])[""]["dtype"])


def write_tensors(path: Path, tensors: Mapping[str, torch.Tensor]) -> None:
    """They may be on any device, or be shards."""
    is_in_memory = all(
        each.is_cpu and not isinstance(each, DTensor) and not paging.applies(each)
        for each in tensors.values()
    )
    (_write_at_once if is_in_memory else _write_in_turn)(path, tensors)


def _write_at_once(path: Path, tensors: Mapping[str, torch.Tensor]) -> None:
    ready, storages = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        ready[name] = tensor.clone() if storage in storages else tensor  # safetensors refuses views
        storages.add(storage)
    try:
        safetensors.torch.save_file(ready, path)
    except safetensors.SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from error


def _write_in_turn(path: Path, tensors: Mapping[str, torch.Tensor]) -> None:
    """The library's writer would first bring them all into the host's memory."""
    names = sorted(tensors, key=lambda name: (-tensors[name].element_size(), name))  # to align them
    entries, end = {}, 0
    for name in names:
        tensor = tensors[name]
        start, end = end, end + tensor.numel() * tensor.element_size()
        entries[name] = {
            "dtype": _type_name(tensor.dtype),
            "shape": list(tensor.shape),
            "data_offsets": [start, end],
        }
    header = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode()
    header += b" " * (-len(header) % _LENGTH_BYTES)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(_LENGTH_BYTES, "little") + header)
        for name in names:
            tensor = shards.whole(tensors[name]).detach().cpu().contiguous()
            if tensor.numel():
                file.write(tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data)
            paging.release(tensor)
