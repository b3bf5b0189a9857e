"""From examples to each step's batches or episodes."""

from fw.data.schedulers import mixing, neighbours, streams  # noqa: F401 (registers their components)
from fw.data.schedulers.feed import Cursor, Feed, Sequential, Shuffle, Stream, micro_batches

__all__ = ["Cursor", "Feed", "Sequential", "Shuffle", "Stream", "micro_batches"]
