"""Loggers, and the progress that a person sees."""

from fw.tracking import loggers  # noqa: F401 (registers its components)
from fw.tracking.console import Progress

__all__ = ["Progress"]
