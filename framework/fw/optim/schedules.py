"""Learning-rate schedules: a linear warm-up from zero, then a decay to `min_lr`."""

import logging
import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import attrs

from fw.config import Count, Natural, NonNegative, Positive, Range, UserError, register
from fw.core.scores.direction import Mode, cost_sign

log = logging.getLogger(__name__)


@register("lr_scheduler", "constant")
@attrs.define
class Constant:
    """The peak rate, after the warm-up."""

    max_steps: int
    warmup_steps: Natural = 0
    """The number of steps in which the rate rises from 0 to its peak."""

    def __attrs_post_init__(self) -> None:
        if self.warmup_steps > self.max_steps:
            log.warning(
                "The warm-up of %d steps outlasts all %d steps.", self.warmup_steps, self.max_steps
            )

    def __call__(self, step: int, peak: float) -> float:
        if step < self.warmup_steps:
            return peak * step / self.warmup_steps
        return self.after_warmup(step, peak)

    def after_warmup(self, step: int, peak: float) -> float:
        return peak


@attrs.define
class _Floored(Constant):
    min_lr: NonNegative = 0.0
    """The floor of the decay, unless the peak itself is lower."""

    def floor(self, peak: float) -> float:
        return min(self.min_lr, peak)  # a group with a tiny rate must not rise to the floor


@register("lr_scheduler", "linear")
@attrs.define
class Linear(_Floored):
    """A straight line to `min_lr`, reached after `decay_steps` (by default, at the end)."""

    decay_steps: Count | None = None
    """The number of steps from the end of the warm-up to `min_lr`. By default they are all."""

    def after_warmup(self, step: int, peak: float) -> float:
        span = self.decay_steps or max(1, self.max_steps - self.warmup_steps)
        progress = min(1.0, (step - self.warmup_steps) / span)
        return self.floor(peak) + (peak - self.floor(peak)) * self.remaining(progress)

    def remaining(self, progress: float) -> float:
        return 1 - progress


@register("lr_scheduler", "cosine")
@attrs.define
class Cosine(Linear):
    """Half a cosine wave down to `min_lr`."""

    def remaining(self, progress: float) -> float:
        return (1 + math.cos(math.pi * progress)) / 2


@register("lr_scheduler", "polynomial")
@attrs.define
class Polynomial(Linear):
    """(1 - progress) ** power, down to `min_lr`."""

    power: Positive = 1.0
    """The exponent. With 1, the rate falls in a straight line."""

    def remaining(self, progress: float) -> float:
        return float((1 - progress) ** self.power)


@register("lr_scheduler", "wsd")
@attrs.define
class WarmupStableDecay(_Floored):
    """Warm-up, stable, decay: the peak rate until the last steps, which fall to `min_lr`."""

    decay_steps: Count | None = None
    """How many of the last steps decay. By default they are a fifth of all the steps."""
    decay: Literal["linear", "cosine", "1-sqrt"] = "linear"
    """The shape of the fall."""

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        if self.warmup_steps + self._span > self.max_steps:
            raise UserError(
                f"{self.warmup_steps} steps of warm-up and {self._span} of decay do not fit into "
                f"{self.max_steps}. Lower warmup_steps or decay_steps."
            )

    @property
    def _span(self) -> int:
        return self.decay_steps or max(1, self.max_steps // 5)

    def after_warmup(self, step: int, peak: float) -> float:
        progress = min(1.0, max(0, step - (self.max_steps - self._span)) / self._span)
        remaining = {
            "linear": 1 - progress,
            "cosine": (1 + math.cos(math.pi * progress)) / 2,
            "1-sqrt": 1 - math.sqrt(progress),
        }[self.decay]
        return self.floor(peak) + (peak - self.floor(peak)) * remaining


@register("lr_scheduler", "inverse_sqrt")
@attrs.define
class InverseSqrt(_Floored):
    """peak * sqrt(warmup_steps / step), and at least `min_lr`."""

    warmup_steps: Count = attrs.field(kw_only=True)

    def after_warmup(self, step: int, peak: float) -> float:
        return max(peak * math.sqrt(self.warmup_steps / step), self.floor(peak))


@register("lr_scheduler", "plateau")
@attrs.define
class Plateau(_Floored):
    """Multiplies the rate by `factor` once over `patience` evaluations in a row fail to improve."""

    metric: str = "val/loss"
    """The score to follow, which an evaluator must report."""
    mode: Mode | None = None
    """Whether a lower or a higher score is better. A loss or a perplexity needs none."""
    factor: Annotated[float, Range(0, 1, open_low=True, open_high=True)] = 0.5
    """Each cut multiplies the rate by this."""
    patience: Natural = 10
    """The rate is cut when more than this many evaluations in a row fail to improve."""
    _best: float = attrs.field(default=math.inf, init=False)
    _failures: int = attrs.field(default=0, init=False)
    _cuts: int = attrs.field(default=0, init=False)

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        cost_sign(self.metric, self.mode)

    def after_warmup(self, step: int, peak: float) -> float:
        return max(peak * self.factor**self._cuts, self.floor(peak))

    def observe(self, scores: Mapping[str, float]) -> None:
        cost = scores[self.metric] * cost_sign(self.metric, self.mode)
        self._failures = 0 if cost < self._best else self._failures + 1
        self._best = min(self._best, cost)
        if self._failures > self.patience:
            self._failures, self._cuts = 0, self._cuts + 1

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._best, "failures": self._failures, "cuts": self._cuts}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._best, self._failures, self._cuts = state["best"], state["failures"], state["cuts"]
