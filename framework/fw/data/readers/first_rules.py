"""A run that was begun by the first release goes on reading its files as that release did.

Some files are read otherwise now, such as class labels by their names. A model that has learned
the old texts must be resumed and scored on those.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from fw.base.text_files import log

_told: ContextVar[set[str] | None] = ContextVar("told", default=None)


@contextmanager
def reading_by_first_rules() -> Iterator[None]:
    token = _told.set(set())
    try:
        yield
    finally:
        _told.reset(token)


def by_first_rules(fault: str | None = None) -> bool:
    """Whether such a run is reading. If so, a warning tells of the `fault` that it keeps."""
    told = _told.get()
    if told is not None and fault and fault not in told:
        told.add(fault)
        log.warning("This run goes on as an earlier fw began it: %s. A new run would not.", fault)
    return told is not None
