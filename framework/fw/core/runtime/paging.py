"""Keeping a model's weights in files that are mapped into memory, and not in the memory itself.

Under FSDP2 no rank may hold the whole model, yet building, checking and reshaping it read all of
it. Weights from safetensors are mapped from their own files, and others from temporary ones. The
pages of each are given back to the system as soon as an operation is done with them.

Only Linux tells which pages can be given back. Elsewhere, all of this does nothing.
"""

import ctypes
import mmap
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.modules.module import register_module_parameter_registration_hook

from fw.base import allocator

_PAGE_TABLE = Path("/proc/self/pagemap")
_FROM_FILE, _SWAPPED, _PRESENT = (np.uint64(1 << bit) for bit in (61, 62, 63))
_MIN_BYTES = 2**17
_LOAD_IN_TURN = "HF_DEACTIVATE_ASYNC_LOAD"

_enabled = False


@contextmanager
def enabled(on: bool = True) -> Iterator[None]:
    global _enabled
    before, _enabled = _enabled, on and os.access(_PAGE_TABLE, os.R_OK)
    try:
        with allocator.giving_back(on):
            yield
    finally:
        _enabled = before


def applies(tensor: Any) -> bool:
    is_plain = _enabled and type(tensor) in (torch.Tensor, torch.nn.Parameter)
    is_dense = is_plain and tensor.is_cpu and tensor.layout == torch.strided
    return bool(is_dense and tensor.nbytes >= _MIN_BYTES and tensor.is_contiguous())


def release(tensor: Any) -> None:
    """Gives its pages back, if the system can read them all from a file again."""
    if not applies(tensor):
        return
    first, pages = _pages(tensor)
    only_here = (pages & (_PRESENT | _SWAPPED) != 0) & (pages & _FROM_FILE == 0)
    if not only_here.any():
        span = ctypes.c_void_p(first * mmap.PAGESIZE), ctypes.c_size_t(len(pages) * mmap.PAGESIZE)
        ctypes.CDLL(None).madvise(*span, mmap.MADV_DONTNEED)


def offload(tensor: torch.Tensor) -> None:
    """Moves it into a temporary file, unless it is mapped from a file already."""
    if applies(tensor) and not _is_mapped(tensor):
        with tempfile.NamedTemporaryFile(prefix="fw-weight-") as file:
            file.write(tensor.detach().flatten().view(torch.uint8).numpy().data)
            file.flush()
            mapped = torch.from_file(file.name, True, tensor.numel(), dtype=tensor.dtype)
        tensor.data = mapped.view(tensor.shape)
    release(tensor)


def offload_weights(module: torch.nn.Module) -> None:
    for parameter in module.parameters():
        offload(parameter)


@contextmanager
def offloading() -> Iterator[None]:
    """If paging is enabled, every parameter that is made or used inside stays out of memory."""
    if not _enabled or _LOAD_IN_TURN in os.environ:
        yield
        return
    os.environ[_LOAD_IN_TURN] = "1"  # or transformers would convert all weights at once
    try:
        hook = register_module_parameter_registration_hook(lambda *call: offload(call[-1]))
        with hook, _Releasing():
            yield
    finally:
        del os.environ[_LOAD_IN_TURN]


class _Releasing(torch.overrides.TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is torch.Tensor.clone and applies(args[0]) and _is_mapped(args[0]):
            offload(result)  # as when a model is copied
        if func.__name__ != "__get__":  # an attribute, such as the shape, reads no page
            for argument in [*args, *(kwargs or {}).values()]:
                release(argument)
        return result


def _is_mapped(tensor: torch.Tensor) -> bool:
    middle = (tensor.data_ptr() + tensor.nbytes // 2) // mmap.PAGESIZE
    ctypes.string_at(middle * mmap.PAGESIZE, 1)  # only a page that is present tells its origin
    first, pages = _pages(tensor)
    return bool(pages[middle - first] & _FROM_FILE)


def _pages(tensor: torch.Tensor) -> tuple[int, np.ndarray]:
    """The number of the first page that it fills, and the system's entry for each of them."""
    first = -(-tensor.data_ptr() // mmap.PAGESIZE)
    end = (tensor.data_ptr() + tensor.nbytes) // mmap.PAGESIZE
    with _PAGE_TABLE.open("rb", buffering=0) as table:
        entries = os.pread(table.fileno(), 8 * (end - first), 8 * first)
    return first, np.frombuffer(entries, np.uint64)
