"""What a person sees: messages, and a progress bar that becomes plain lines in a file."""

import html
import importlib
import logging
import math
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, ClassVar, Self

import rich.console
import rich.progress

from fw.base.process import current_rank
from fw.config.secrets import scrub

log = logging.getLogger(__name__)

_QUIET_SECONDS = 30
_SECONDS_BETWEEN_DRAWS = 0.5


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


def format_value(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def format_values(values: Mapping[str, object]) -> str:
    return "  ".join(f"{name} {format_value(value)}" for name, value in values.items())


class _NotebookBar:
    """Plain HTML that is replaced in place, which needs no widgets and no extension."""

    def __init__(self, label: str, total: int) -> None:
        self._label, self._total, self._drawn = label, total, -math.inf
        self._handle: Any = importlib.import_module("IPython.display").DisplayHandle()

    def clear(self) -> None:
        if self._drawn > -math.inf:
            self._handle.update({"text/html": "", "text/plain": ""}, raw=True)

    def draw(self, done: int, status: str, is_last: bool = False) -> None:
        if not is_last and time.monotonic() - self._drawn < _SECONDS_BETWEEN_DRAWS:
            return
        counts = f"{done}/{self._total}  {status}"
        bar = f'<progress value="{done}" max="{self._total}"></progress>'
        content = {
            "text/html": f"{html.escape(self._label)} {bar} {html.escape(counts)}",
            "text/plain": f"{self._label} {counts}",
        }
        is_shown = self._drawn > -math.inf
        (self._handle.update if is_shown else self._handle.display)(content, raw=True)
        self._drawn = time.monotonic()


class Progress:
    """A bar on a terminal or in a notebook. Elsewhere, a line for each report or silence."""

    _open: ClassVar[int] = 0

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
            refresh_per_second=1 / _SECONDS_BETWEEN_DRAWS,
            transient=True,
        )
        self._task = self._bar.add_task(label, total=total, completed=done, status="")
        in_notebook = self._bar.console.is_jupyter
        self._notebook = _NotebookBar(label, total) if in_notebook else None
        self._live = in_notebook or (self._bar.console.file.isatty() and not current_rank())

    def __enter__(self) -> Self:
        Progress._open += 1
        if self._live and not self._notebook:
            with suppress(OSError):
                self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        Progress._open -= 1
        if self._notebook and Progress._open:  # or each evaluation would leave a bar behind
            self._notebook.clear()
        elif self._notebook:
            self._notebook.draw(self._done, self._status(), is_last=True)
        elif self._live:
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
        if self._notebook:
            self._notebook.draw(self._done, self._status())
        else:
            self._bar.update(self._task, completed=self._done, status=self._status())

    def _status(self) -> str:
        return f"{format_values(self._shown)}  {self._pace()}".strip()

    def report(self, values: Mapping[str, float], routine: bool = True) -> None:
        """Where there is a bar, it stands for the routine reports."""
        self._spoke = time.monotonic()
        parts = [f"{self._label} {self._done}/{self._total}", format_values(values), self._pace()]
        log.info("  ".join(filter(None, parts)), extra={"file_only": routine and self._live})

    def _pace(self) -> str:
        seconds, done = self._updated - self._began, self._done - self._done_before
        if not done:
            return ""
        left = timedelta(seconds=round(seconds / done * (self._total - self._done)))
        speed = f"{self._tokens / seconds:,.0f} tokens/s  " if self._tokens else ""
        return f"{speed}{left} left"
