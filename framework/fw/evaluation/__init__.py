"""Evaluators and metrics."""

from fw.evaluation import loss, metrics  # noqa: F401 (registers their components)
from fw.evaluation.generating import Generation, Output, Prompt
from fw.evaluation.generation import DecodingEvaluator, GenerationEvaluator
from fw.evaluation.scoring import rehearse, score

__all__ = [
    "DecodingEvaluator",
    "Generation",
    "GenerationEvaluator",
    "Output",
    "Prompt",
    "rehearse",
    "score",
]
