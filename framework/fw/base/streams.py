"""A console that cannot stop a run: it may be closed, full, or never read."""

import errno
import io
import os
import select
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

_PATIENCE_SECONDS = 30
_GAP = b"\n[The console took no output for a while. The run's log.txt has its messages.]\n"

stopping = False
"""Set by the signal handler. From then on, nothing waits for the console."""


def _has_room(descriptor: int, seconds: float) -> bool:
    return bool(select.select([], [descriptor], [], seconds)[1])


def write_if_ready(text: str) -> None:
    """For a signal handler, which may have interrupted a write, and so can take no lock."""
    with suppress(OSError):
        if os.name != "posix" or _has_room(2, 0):
            os.write(2, text.encode(errors="backslashreplace"))


class _Guarded(io.RawIOBase):
    """Gives up what cannot be written, and says so once the console works again."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._has_gap = descriptor, False

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def write(self, data: Any) -> int:
        rest = _GAP + bytes(data) if self._has_gap else bytes(data)
        try:
            while rest and self._wait():
                # No more than is sure to fit, so that the call cannot block.
                rest = rest[os.write(self._descriptor, rest[: select.PIPE_BUF]) :]
        except OSError as error:
            if error.errno in (errno.EIO, errno.EPIPE):  # gone for good, for other writers too
                with Path(os.devnull).open("wb") as nowhere:
                    os.dup2(nowhere.fileno(), self._descriptor)
        self._has_gap = bool(rest)
        return len(data)

    def _wait(self) -> bool:
        deadline = time.monotonic() + (0 if self._has_gap else _PATIENCE_SECONDS)
        while not stopping and time.monotonic() < deadline:
            if _has_room(self._descriptor, 0.1):
                return True
        return _has_room(self._descriptor, 0)


def _guard(stream: Any, original: Any) -> Any:
    if stream is None:  # closed before the process began
        return Path(os.devnull).open("w", encoding="utf-8")
    if stream is not original or os.name != "posix":  # a notebook's or the caller's own
        return stream
    with suppress(OSError):
        stream.flush()
    raw: Any = _Guarded(stream.fileno())
    return io.TextIOWrapper(raw, stream.encoding, "backslashreplace", write_through=True)


@contextmanager
def guarded_console() -> Iterator[None]:
    before = sys.stdout, sys.stderr
    sys.stdout, sys.stderr = _guard(sys.stdout, sys.__stdout__), _guard(sys.stderr, sys.__stderr__)
    try:
        yield
    finally:
        sys.stdout, sys.stderr = before
