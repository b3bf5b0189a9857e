"""Readers, data sets and data schedulers."""

from fw.data import datasets  # noqa: F401 (registers its components)
from fw.data.datasets.named_texts import NamedTexts, TextRow
from fw.data.datasets.row_texts import encode_rows
from fw.data.datasets.special_tokens import SpecialTokens
from fw.data.datasets.token_cache import cached_examples
from fw.data.disk_cache import cached_arrays
from fw.data.readers import Format, detect_format, read_hub, read_lines, read_rows
from fw.data.readers.rows import Row
from fw.data.readers.spelled import parsed_cell
from fw.data.schedulers import Cursor, Feed, Stream, micro_batches
from fw.data.schedulers.episodes import EpisodeCursor
from fw.data.schedulers.kernels import KernelEpisodes

__all__ = [
    "Cursor",
    "EpisodeCursor",
    "Feed",
    "Format",
    "KernelEpisodes",
    "NamedTexts",
    "Row",
    "SpecialTokens",
    "Stream",
    "TextRow",
    "cached_arrays",
    "cached_examples",
    "detect_format",
    "encode_rows",
    "micro_batches",
    "parsed_cell",
    "read_hub",
    "read_lines",
    "read_rows",
]
