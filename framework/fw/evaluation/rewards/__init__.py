"""Rewards: numbers for what a model has written."""

from fw.evaluation.rewards import (  # noqa: F401 (registers their components)
    evaluator,
    final_answer,
    reward_model,
    rules,
)
