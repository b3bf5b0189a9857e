"""Evaluators."""

from fw.evaluation import loss  # noqa: F401 (registers its component)
from fw.evaluation.scoring import score

__all__ = ["score"]
