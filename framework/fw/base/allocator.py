"""Whether glibc keeps freed memory, which is faster, or gives it back, which needs less."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from malloc.h
_DEFAULT_MMAP_MAX = 65536
_LARGE_BYTES = 2**18

_is_keeping = False


def keep() -> None:
    global _is_keeping
    _is_keeping = True
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


@contextmanager
def giving_back(wanted: bool = True) -> Iterator[None]:
    """For work that frees many large tensors of one size, in order to save memory.

    glibc before 2.38 cannot reuse an aligned block for another of its size, so dozens would stay.
    """
    global _is_keeping
    if not (wanted and _is_keeping):
        yield
        return
    _is_keeping = False
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, _DEFAULT_MMAP_MAX)
    libc.mallopt(_M_MMAP_THRESHOLD, _LARGE_BYTES)
    try:
        yield
    finally:
        keep()
