"""Readers, data sets and data schedulers."""

from fw.data import concat, mixing, neighbours, streams, table, text  # noqa: F401 (registers their components)
from fw.data.episodes import EpisodeCursor
from fw.data.readers import Row, read_hub, read_lines, read_rows
from fw.data.schedulers import Cursor, Feed, Stream

__all__ = [
    "Cursor",
    "EpisodeCursor",
    "Feed",
    "Row",
    "Stream",
    "read_hub",
    "read_lines",
    "read_rows",
]
