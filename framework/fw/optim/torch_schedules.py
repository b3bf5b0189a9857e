"""The schedulers of `torch.optim.lr_scheduler`, each under its class's name in snake case.

torch computes the rates, so they are the same as in a plain loop that calls `scheduler.step()`
after each update. What torch calls an epoch is a step here.
"""

import logging
import math
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Annotated, Any, Literal

import torch
from torch.optim import lr_scheduler

from fw.base.errors import located
from fw.config import (
    Count,
    Fraction,
    Lazy,
    Natural,
    NonNegative,
    Positive,
    Range,
    UserError,
    register,
)
from fw.core import LRScheduler
from fw.core.scores.direction import Mode, cost_sign
from fw.optim.scheduler_adapter import TorchSchedule, stand_in
from fw.optim.torch_signatures import Arguments, with_signature

log = logging.getLogger(__name__)

Share = Annotated[float, Range(0, 1)]


_SUMMARIES = {
    lr_scheduler.ConstantLR: "a lower rate at first, and then the optimizer's own",
    lr_scheduler.CosineAnnealingLR: "the rate follows a cosine wave",
    lr_scheduler.CosineAnnealingWarmRestarts: "the rate falls along a cosine, again and again",
    lr_scheduler.CyclicLR: "the rate rises and falls in straight lines",
    lr_scheduler.ExponentialLR: "the rate is multiplied by `gamma` after every step",
    lr_scheduler.LambdaLR: "each step gets its own share of the rate",
    lr_scheduler.LinearLR: "a straight line between two shares of the rate",
    lr_scheduler.MultiplicativeLR: "each step's rate but the first is a multiple of the last",
    lr_scheduler.MultiStepLR: "the rate is multiplied by `gamma` at each milestone",
    lr_scheduler.OneCycleLR: "the rate rises once, and then falls far below where it began",
    lr_scheduler.PolynomialLR: "the rate falls to zero as (1 - progress) ** power",
    lr_scheduler.StepLR: "the rate is multiplied by `gamma` at regular intervals",
}
_ARGUMENTS: Arguments = {
    "gamma": (Positive, "The factor by which the rate is multiplied."),
    "step_size": (Count, "The number of steps between two cuts."),
    "milestones": (Sequence[Natural], "The numbers of finished steps after which the rate is cut."),
    "lr_lambda": (
        Sequence[NonNegative],
        "The function's value for each step from 0, which Jsonnet can compute.",
    ),
    "factor": (Share, "The share of the rate that the first steps get."),
    "constant_lr.total_iters": (Natural, "How many steps get that share."),
    "start_factor": (Annotated[float, Range(0, 1, open_low=True)], "The share at the first step."),
    "end_factor": (Share, "The share at the end of the line, and after it."),
    "total_iters": (Count, "The number of steps after which the rate changes no more."),
    "power": (Positive, "The exponent. With 1, the rate falls in a straight line."),
    "T_max": (Count | None, "The steps from the highest rate to the lowest. By default, all."),
    "T_0": (Count, "The number of steps before the first restart."),
    "T_mult": (Count, "Each fall is this many times as long as the one before it."),
    "eta_min": (NonNegative, "The lowest rate."),
    "base_lr": (NonNegative, "The lowest rate."),
    "max_lr": (NonNegative | None, "The highest rate. By default it is the optimizer's."),
    "step_size_up": (Count, "The number of steps in which the rate rises."),
    "step_size_down": (Count | None, "The number in which it falls. By default they are as many."),
    "mode": (
        Literal["triangular", "triangular2", "exp_range"],
        "`triangular2` halves the height of each cycle, and `exp_range` shrinks it by `gamma`.",
    ),
    "cyclic_lr.gamma": (Positive, "With `exp_range`, the height shrinks by this in each step."),
    "cycle_momentum": (bool, "Whether the optimizer's momentum moves against the rate."),
    "base_momentum": (Fraction, "The momentum at the highest rate."),
    "max_momentum": (Fraction, "The momentum at the lowest rate."),
    "total_steps": (Count | None, "The length of the cycle. By default it is the stage's."),
    "pct_start": (Share, "The share of the cycle in which the rate rises."),
    "anneal_strategy": (Literal["cos", "linear"], "The curve along which the rate moves."),
    "div_factor": (Positive, "The highest rate is this many times the first."),
    "final_div_factor": (Positive, "The first rate is this many times the last."),
    "three_phase": (bool, "Whether the rate first falls back as quickly as it rose."),
}


def _build(torch_class: Any, max_steps: int, settings: dict[str, Any]) -> TorchSchedule:
    for key in settings.keys() & {"T_max", "total_steps"}:
        settings[key] = settings[key] or max_steps
    length = settings.get("total_steps", math.inf)
    if "lr_lambda" in settings:  # a config cannot hold a function
        values = settings["lr_lambda"]
        if not values:
            raise UserError("give a value for each step.", ".lr_lambda")
        settings["lr_lambda"], length = values.__getitem__, len(values)

    def make(optimizer: torch.optim.Optimizer) -> Any:
        if "max_lr" in settings and settings["max_lr"] is None:
            return torch_class(optimizer, **settings | {"max_lr": optimizer.defaults["lr"]})
        return torch_class(optimizer, **settings)

    return TorchSchedule(make, settings.get("cycle_momentum", False), length)


for _class, _text in _SUMMARIES.items():
    _name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", _class.__name__).lower()
    _summary = f"torch's {_class.__name__}: {_text}."
    register("lr_scheduler", _name)(with_signature(_build, _class, _name, _summary, _ARGUMENTS))


@register("lr_scheduler", "sequential_lr")
def sequential_lr(
    max_steps: int, schedulers: Sequence[Lazy[LRScheduler]], milestones: Sequence[Count]
) -> LRScheduler:
    """torch's SequentialLR: several of torch's schedulers, one after another.

    Args:
        schedulers: Each counts its steps from where it begins.
        milestones: The numbers of finished steps after which the next one takes over.
    """
    if len(milestones) != len(schedulers) - 1 or list(milestones) != sorted(set(milestones)):
        raise UserError("give one between each two schedulers, in rising order.", ".milestones")
    if milestones and milestones[-1] >= max_steps:
        log.warning("The milestone %d is never reached in %d steps.", milestones[-1], max_steps)
    starts, parts = [0, *milestones], []
    for config, start, end in zip(schedulers, starts, [*milestones, max_steps], strict=True):
        parts.append(_torch_schedule(config, max(1, end - start)))
        if config is not schedulers[-1]:
            with located(config.place):
                parts[-1].check_length(end - start)

    def make(optimizer: torch.optim.Optimizer) -> lr_scheduler.SequentialLR:
        made = [each.make(optimizer) for each in parts]
        return lr_scheduler.SequentialLR(optimizer, made, list(milestones))

    cycles_momentum = any(each.cycles_momentum for each in parts)
    return TorchSchedule(make, cycles_momentum, starts[-1] + parts[-1].length)


@register("lr_scheduler", "chained_scheduler")
def chained_scheduler(max_steps: int, schedulers: Sequence[Lazy[LRScheduler]]) -> LRScheduler:
    """torch's ChainedScheduler: several of torch's schedulers at once.

    Args:
        schedulers: In every step, each changes the rate that the one before it has left.
    """
    parts = [_torch_schedule(each, max_steps) for each in schedulers]

    def make(optimizer: torch.optim.Optimizer) -> lr_scheduler.ChainedScheduler:
        return lr_scheduler.ChainedScheduler([each.make(optimizer) for each in parts], optimizer)

    cycles_momentum = any(each.cycles_momentum for each in parts)
    return TorchSchedule(make, cycles_momentum, min((each.length for each in parts), default=0))


@register("lr_scheduler", "reduce_lr_on_plateau")
class ReduceLROnPlateau:
    """torch's ReduceLROnPlateau, which is given a score after each periodic evaluation.

    Args:
        threshold: A smaller improvement counts as none.
        threshold_mode: Whether the threshold is relative to the best score, or absolute.
        cooldown: The number of evaluations that are not counted after a cut.
        metric: The score to follow, which an evaluator must report.
        mode: Whether a lower or a higher score is better. A loss or a perplexity needs none.
        factor: Each cut multiplies the rate by this.
        patience: The rate is cut when more than this many evaluations in a row fail to improve.
        min_lr: The floor of the decay, unless the peak itself is lower.
    """

    def __init__(
        self,
        max_steps: int,
        metric: str = "val/loss",
        mode: Mode | None = None,
        factor: Fraction = 0.1,
        patience: Natural = 10,
        threshold: NonNegative = 1e-4,
        threshold_mode: Literal["rel", "abs"] = "rel",
        cooldown: Natural = 0,
        min_lr: NonNegative = 0.0,
    ) -> None:
        self.metric = metric
        self._make = partial(
            lr_scheduler.ReduceLROnPlateau,
            mode="min" if cost_sign(metric, mode) > 0 else "max",
            factor=factor,
            patience=patience,
            threshold=threshold,
            threshold_mode=threshold_mode,
            cooldown=cooldown,
            min_lr=min_lr,
        )
        self._scores: list[float] = []

    def __call__(self, step: int, peak: float) -> float:
        optimizer = stand_in(peak)
        scheduler = self._make(optimizer)
        for score in self._scores:
            scheduler.step(score)
        return float(optimizer.param_groups[0]["lr"])

    def observe(self, scores: Mapping[str, float]) -> None:
        self._scores.append(scores[self.metric])

    def state_dict(self) -> dict[str, list[float]]:
        return {"scores": list(self._scores)}

    def load_state_dict(self, state: Mapping[str, list[float]]) -> None:
        self._scores = list(state["scores"])


def _torch_schedule(config: Lazy[LRScheduler], max_steps: int) -> TorchSchedule:
    schedule = config.build(max_steps)
    if not isinstance(schedule, TorchSchedule):
        problem = "only torch's own schedulers that count steps can be combined, such as linear_lr."
        raise UserError(problem, config.place)
    return schedule
