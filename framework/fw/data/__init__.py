"""Readers, data sets and data schedulers."""

from fw.data import table, text  # noqa: F401 (registers their components)
from fw.data.schedulers import Cursor, Feed

__all__ = ["Cursor", "Feed"]
