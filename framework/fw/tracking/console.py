"""What a person sees: messages, and a progress bar that becomes plain lines in a file."""

import logging
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Self

import rich.console
import rich.progress

from fw.base.process import current_rank
from fw.config.secrets import scrub

log = logging.getLogger(__name__)

_QUIET_SECONDS = 30


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Look sys.stderr up each time: a live progress bar stands in for it.
        if not getattr(record, "file_only", False):
            prefix = "warning: " if record.levelno >= logging.WARNING else ""
            with suppress(OSError, ValueError):  # a run outlives its terminal
                print(prefix + scrub(record.getMessage()), file=sys.stderr, flush=True)


class _FileHandler(logging.Handler):
    """Opens the file for each message, so that it goes on by itself once there is room again."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        self._path, self._warned = path, False

    def emit(self, record: logging.LogRecord) -> None:
        try:
            with self._path.open("a", encoding="utf-8", errors="replace") as file:
                print(scrub(self.format(record)), file=file)
        except OSError as error:
            if not self._warned:
                self._warned = True
                log.warning("Cannot write %s (%s). The run goes on.", self._path, error.strerror)


def show_messages() -> None:
    logger = logging.getLogger("fw")
    if not any(isinstance(handler, _ConsoleHandler) for handler in logger.handlers):
        logger.addHandler(_ConsoleHandler())
        logger.setLevel(logging.ERROR if current_rank() else logger.level or logging.INFO)
        logger.propagate = False  # some libraries give the root logger a handler of their own


@contextmanager
def copy_messages(path: Path) -> Iterator[None]:
    handler = _FileHandler(path)
    logging.getLogger("fw").addHandler(handler)
    try:
        yield
    finally:
        logging.getLogger("fw").removeHandler(handler)
        handler.close()


@contextmanager
def quiet() -> Iterator[None]:
    """For a dry run, whose messages would all be repeated."""
    logger = logging.getLogger("fw")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def format_values(values: Mapping[str, object]) -> str:
    return "  ".join(
        f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}"
        for name, value in values.items()
    )


class Progress:
    """A bar on a terminal. Elsewhere, a line for each report and after each long silence."""

    def __init__(self, label: str, total: int, done: int = 0) -> None:
        self._label, self._total, self._done, self._done_before = label, total, done, done
        self._began = self._updated = self._spoke = time.monotonic()
        self._tokens = 0
        self._shown: dict[str, float] = {}
        self._bar = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(bar_width=20),
            rich.progress.MofNCompleteColumn(),
            rich.progress.TextColumn("{task.fields[status]}", markup=False),
            console=rich.console.Console(stderr=True),
            redirect_stdout=False,
            refresh_per_second=2,
            transient=True,
        )
        self._task = self._bar.add_task(label, total=total, completed=done, status="")
        self._live = self._bar.console.file.isatty() and not current_rank()

    def __enter__(self) -> Self:
        if self._live:
            with suppress(OSError):
                self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            with suppress(OSError):
                self._bar.stop()

    def update(self, done: int, tokens: int) -> None:
        """`tokens` counts from the moment that this bar was made."""
        self._done, self._tokens, self._updated = done, tokens, time.monotonic()
        self.show()
        if not self._live and self._updated - self._spoke > _QUIET_SECONDS:
            self.report(self._shown)

    def show(self, **values: float) -> None:
        self._shown |= values
        status = f"{format_values(self._shown)}  {self._pace()}".strip()
        self._bar.update(self._task, completed=self._done, status=status)

    def report(self, values: Mapping[str, float], routine: bool = True) -> None:
        """On a terminal, the bar stands for the routine reports."""
        self._spoke = time.monotonic()
        parts = [f"{self._label} {self._done}/{self._total}", format_values(values), self._pace()]
        log.info("  ".join(filter(None, parts)), extra={"file_only": routine and self._live})

    def _pace(self) -> str:
        seconds, done = self._updated - self._began, self._done - self._done_before
        if not done:
            return ""
        left = timedelta(seconds=round(seconds / done * (self._total - self._done)))
        return f"{self._tokens / seconds:,.0f} tokens/s  {left} left"
