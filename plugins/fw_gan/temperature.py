"""Schedules of the Gumbel softmax's inverse temperature."""

import math
from typing import Literal

import attrs

from fw import UserError
from fw.config import Positive


@attrs.frozen(kw_only=True)
class InverseTemperature:
    """From 1 up to `max` over the stage. It sharpens the gradient, and changes no sample."""

    schedule: Literal["no", "lin", "exp", "log", "sigmoid", "quad", "sqrt"] = "no"
    """The shape of the rise. With `no`, it stays at 1."""
    max: Positive | None = None
    """Its value at the end of the stage."""

    def __attrs_post_init__(self) -> None:
        if (self.max is None) != (self.schedule == "no"):
            raise UserError("give max with any schedule but 'no', which stays at 1.")

    def at(self, step: int, steps: int) -> float:
        if self.max is None:
            return 1.0
        if self.schedule == "exp":
            return float(self.max ** (step / steps))
        done = step / max(steps - 1, 1)
        rise = {
            "lin": done,
            "quad": done**2,
            "sqrt": math.sqrt(done),
            "log": math.log(step + 1) / math.log(max(steps, 2)),
            "sigmoid": 1 / (1 + math.exp(10 - 20 * step / steps)),
        }
        return 1 + (self.max - 1) * rise[self.schedule]
