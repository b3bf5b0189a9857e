"""Evaluators and metrics."""

from fw.evaluation import loss, metrics  # noqa: F401 (registers their components)
from fw.evaluation.generation import DecodingEvaluator
from fw.evaluation.scoring import score

__all__ = ["DecodingEvaluator", "score"]
