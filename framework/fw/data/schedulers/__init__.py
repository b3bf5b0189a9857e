"""From examples to each step's batches or episodes."""

from fw.data.schedulers import few_shot, kernels, mixing, neighbours, streams  # noqa: F401 (registers them)
from fw.data.schedulers.feed import Cursor, Feed, Sequential, Shuffle, Stream, micro_batches

__all__ = ["Cursor", "Feed", "Sequential", "Shuffle", "Stream", "micro_batches"]
