"""Readers, data sets and data schedulers."""

from fw.data import concat, mixing, neighbours, streams, table, text  # noqa: F401 (registers their components)
from fw.data.episodes import EpisodeCursor
from fw.data.readers import Format, detect_format, read_hub, read_lines, read_rows
from fw.data.rows import Row
from fw.data.schedulers import Cursor, Feed, Stream

__all__ = [
    "Cursor",
    "EpisodeCursor",
    "Feed",
    "Format",
    "Row",
    "Stream",
    "detect_format",
    "read_hub",
    "read_lines",
    "read_rows",
]
