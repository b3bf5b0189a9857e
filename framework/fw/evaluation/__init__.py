"""Evaluators and metrics."""

from fw.evaluation import generation, loss, metrics  # noqa: F401 (registers their components)
from fw.evaluation.scoring import score

__all__ = ["score"]
