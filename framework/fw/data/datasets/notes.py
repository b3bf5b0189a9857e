"""What readers tell of a file, kept so that a start that does not read the file can tell it too."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from fw.base.text_files import log

Note = tuple[int, str]
"""A level of logging, and a message."""

_MAX_DETAILS = 10


@contextmanager
def collecting() -> Iterator[list[Note]]:
    """Holds the messages back. Of what was detected, it keeps only that of the first few files."""
    notes: list[Note] = []
    details = 0

    def keep(record: logging.LogRecord) -> bool:
        nonlocal details
        if record.levelno == logging.DEBUG:
            details += 1
        if record.levelno > logging.DEBUG or details <= _MAX_DETAILS:
            notes.append((record.levelno, record.getMessage()))
        return False

    level = log.level
    log.setLevel(logging.DEBUG)
    log.addFilter(keep)
    try:
        yield notes
    finally:
        log.removeFilter(keep)
        log.setLevel(level)


def tell(notes: Iterable[Note], told: set[str]) -> None:
    """Each only once: the first rows of a large data set are read twice."""
    for level, message in notes:
        if message not in told and log.isEnabledFor(level):
            told.add(message)
            log.log(level, "%s", message)
