"""Using one of torch's schedulers as a function of the step and the peak rate."""

import math
from collections.abc import Callable
from typing import Any

import torch

from fw.config import Lazy, UserError
from fw.core import LRScheduler

_STEPS_TRIED = 10
MakeScheduler = Callable[[torch.optim.Optimizer], Any]


def stand_in(peak: float) -> torch.optim.Optimizer:
    """An optimizer with nothing to update, for a scheduler to write its rate and momentum to."""
    optimizer = torch.optim.SGD([torch.zeros(1, device="cpu")], lr=peak)
    optimizer.param_groups[0]["params"] = []
    return optimizer


class TorchSchedule(LRScheduler):
    """Runs a scheduler up to the step that is asked for, and so has no state to save."""

    def __init__(
        self, make: MakeScheduler, cycles_momentum: bool = False, length: float = math.inf
    ) -> None:
        """`length` is the number of steps that it has rates for."""
        self.make, self.cycles_momentum, self.length = make, cycles_momentum, length
        try:
            self._restart(peak=1.0)  # so that torch refuses bad arguments now
        except ZeroDivisionError as error:
            raise UserError("one of its phases has no steps. Make that one longer.") from error

    def __call__(self, step: int, peak: float) -> float:
        if step < self._step or peak != self._peak:
            self._restart(peak)
        while self._step < step:
            self._scheduler.step()
            self._step += 1
        return float(self._optimizer.param_groups[0]["lr"])

    @property
    def momentum(self) -> float | None:
        """For the step that was asked for last."""
        return self._optimizer.param_groups[0]["momentum"] if self.cycles_momentum else None

    def check_length(self, steps: int) -> None:
        if self.length < steps:
            raise UserError(f"it has rates for {self.length} of {steps} steps. Make it longer.")

    def check_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        if self.cycles_momentum and {"betas", "momentum"}.isdisjoint(optimizer.defaults):
            name = type(optimizer).__name__
            raise UserError(f"{name} has no momentum to cycle. Set cycle_momentum: false.")

    def overrides(self, peak: float, steps: int) -> bool:
        """Whether rates of its own, such as a `max_lr`, take the place of that peak.

        A floor below the peak, such as an `eta_min`, does not.
        """
        tried = range(min(steps, _STEPS_TRIED))
        own, given = ([self(step, each) for step in tried] for each in (0.0, peak))
        return max(own) > peak or (any(own) and own == given)

    def _restart(self, peak: float) -> None:
        self._step, self._peak = 0, peak
        self._optimizer = stand_in(peak)
        self._scheduler = self.make(self._optimizer)
        self._optimizer.step()  # torch warns of a scheduler that steps first


def build_schedule(config: Lazy[LRScheduler], max_steps: int) -> LRScheduler:
    factory = config.component.factory
    if isinstance(factory, type) and issubclass(factory, torch.optim.lr_scheduler.LRScheduler):
        raise UserError(
            f"{config.component.provider} is a scheduler of torch's, which takes an optimizer. "
            "Register a class that takes max_steps instead, and whose __call__(step, peak) gives "
            "the rate.",
            config.place,
        )
    return config.build(max_steps)
