"""Following one score, to keep the best checkpoint and to stop early."""

import math
from collections.abc import Mapping
from typing import Any

import attrs

from fw.config import Count, NonNegative
from fw.core.scores import Mode, cost_sign


@attrs.frozen
class Best:
    metric: str = "val/loss"
    mode: Mode | None = None
    patience: Count | None = None
    """Stop after this many evaluations in a row without improvement."""
    min_delta: NonNegative = 0.0

    def __attrs_post_init__(self) -> None:
        cost_sign(self.metric, self.mode)


class BestSoFar:
    def __init__(self, rule: Best | None) -> None:
        self.rule = rule
        self.step: int | None = None
        self.scores: dict[str, float] = {}
        self.failures = 0

    @property
    def out_of_patience(self) -> bool:
        return bool(self.rule and self.rule.patience and self.failures >= self.rule.patience)

    def observe(self, step: int, scores: Mapping[str, float], periodic: bool) -> None:
        if self.rule is None:
            return
        sign = cost_sign(self.rule.metric, self.rule.mode)
        best = sign * self.scores[self.rule.metric] if self.scores else math.inf
        if sign * scores[self.rule.metric] < best - self.rule.min_delta:
            self.step, self.scores, self.failures = step, dict(scores), 0
        elif periodic:
            self.failures += 1

    def results(self) -> dict[str, float]:
        if self.step is None:
            return {}
        return {"best/step": self.step, **{f"best/{k}": v for k, v in self.scores.items()}}

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.step, "scores": self.scores, "failures": self.failures}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.step, self.scores, self.failures = state["step"], state["scores"], state["failures"]
