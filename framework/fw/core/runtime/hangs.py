"""Saying where a rank is, when a signal does not stop it."""

import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from fw.base import streams
from fw.core.runtime.signals import watching_signals

_SECONDS = 5


@contextmanager
def naming_hung_rank(rank: int) -> Iterator[None]:
    ended = threading.Event()

    def watch(numbers: Iterator[int]) -> None:
        if next(numbers, None) is None or ended.wait(_SECONDS):
            return
        # Not `faulthandler`: it would mix up the ranks' lines, and block on a console that is full.
        stack = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
        frame = next(each for each in reversed(stack) if "/torch/" not in each.filename)
        streams.write_if_ready(
            f"rank {rank} has not stopped yet: it is at {frame.filename}:{frame.lineno}, in "
            f"{frame.name}. If it hangs, press Ctrl-C again to stop without saving.\n"
        )

    with watching_signals(watch):
        try:
            yield
        finally:
            ended.set()
