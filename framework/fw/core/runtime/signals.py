"""SIGINT, SIGTERM and SIGHUP, held back while stopping would lose work."""

import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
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


@contextmanager
def watching_signals(watch: Callable[[Iterator[int]], None]) -> Iterator[None]:
    """A thread gets each stop signal: Python runs no handler while it is stuck in a call."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    wanted = stop_signals()

    def run() -> None:
        with reader:
            numbers = (each[0] for each in iter(lambda: reader.recv(1), b"") if each[0] in wanted)
            watch(numbers)
            for _ in numbers:  # a signal that found the socket closed would print an error
                pass

    before = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
    threading.Thread(target=run, daemon=True).start()
    try:
        yield
    finally:
        signal.set_wakeup_fd(before)
        writer.close()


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
        is_first = self.pending is None
        self.pending, streams.stopping = number, True
        if not is_first and number == signal.SIGINT:
            raise Interrupted(number)
        self._raise_unless_held()
        if is_first and not current_rank():
            notice = "Saving after this step. Press Ctrl-C again to stop without saving.\n"
            streams.write_if_ready(notice)

    def _raise_unless_held(self) -> None:
        if self.pending is not None and not self._held:
            raise Interrupted(self.pending)


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Raises `TimeoutError` inside. It needs the alarm of a POSIX main thread to be free."""
    is_main = threading.current_thread() is threading.main_thread()
    if sys.platform == "win32" or not is_main or signal.getitimer(signal.ITIMER_REAL)[0]:
        yield
        return

    def give_up(*_: object) -> None:
        raise TimeoutError(f"it has not answered for {seconds} seconds.")

    before = signal.signal(signal.SIGALRM, give_up)
    signal.setitimer(signal.ITIMER_REAL, seconds, seconds)  # again, if a retry swallows the error
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
