"""SIGINT, SIGTERM and SIGHUP, held back while stopping would lose work."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from fw.base import streams
from fw.base.errors import Interrupted
from fw.base.process import current_rank


def stop_signals() -> list[signal.Signals]:
    """Under nohup, a hang-up stays ignored."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    return numbers


class Signals:
    """Raises `Interrupted` when a signal comes, or, while held, leaves it `pending`."""

    def __init__(self) -> None:
        self.pending: int | None = None
        self._held = False

    @contextmanager
    def installed(self) -> Iterator[None]:
        numbers = stop_signals()
        if threading.current_thread() is not threading.main_thread():
            yield  # Python lets only the main thread handle signals
            return
        streams.stopping = False
        previous = [signal.signal(number, self._receive) for number in numbers]
        try:
            yield
        finally:
            for number, handler in zip(numbers, previous, strict=True):
                signal.signal(number, handler)

    @contextmanager
    def held(self, held: bool = True) -> Iterator[None]:
        """A pending signal is raised as soon as signals are no longer held."""
        before, self._held = self._held, held
        try:
            self._raise_unless_held()
            yield
        finally:
            self._held = before
        self._raise_unless_held()

    def _receive(self, number: int, _frame: object) -> None:
        impatient = self.pending is not None and number == signal.SIGINT
        self.pending, streams.stopping = number, True
        if impatient:
            raise Interrupted(number)
        self._raise_unless_held()
        if not current_rank():
            notice = "Saving after this step. Press Ctrl-C again to stop without saving.\n"
            streams.write_if_ready(notice)

    def _raise_unless_held(self) -> None:
        if self.pending is not None and not self._held:
            raise Interrupted(self.pending)
