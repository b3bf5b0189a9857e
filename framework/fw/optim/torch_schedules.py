"""The schedulers of `torch.optim.lr_scheduler`, each under its class's name in snake case.

torch computes the rates, so they are the same as in a plain loop that calls `scheduler.step()`
after each update. What torch calls an epoch is a step here.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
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

log = logging.getLogger(__name__)

Share = Annotated[float, Range(0, 1)]


@register("lr_scheduler", "step_lr")
def step_lr(max_steps: int, step_size: Count, gamma: Positive = 0.1) -> LRScheduler:
    """torch's StepLR: the rate is multiplied by `gamma` at regular intervals.

    Args:
        step_size: The number of steps between two cuts.
    """
    return TorchSchedule(partial(lr_scheduler.StepLR, step_size=step_size, gamma=gamma))


@register("lr_scheduler", "multi_step_lr")
def multi_step_lr(
    max_steps: int, milestones: Sequence[Natural], gamma: Positive = 0.1
) -> LRScheduler:
    """torch's MultiStepLR: the rate is multiplied by `gamma` at each milestone.

    Args:
        milestones: The numbers of finished steps after which the rate is cut.
    """
    return TorchSchedule(partial(lr_scheduler.MultiStepLR, milestones=milestones, gamma=gamma))


@register("lr_scheduler", "exponential_lr")
def exponential_lr(max_steps: int, gamma: Positive) -> LRScheduler:
    """torch's ExponentialLR: the rate is multiplied by `gamma` after every step."""
    return TorchSchedule(partial(lr_scheduler.ExponentialLR, gamma=gamma))


@register("lr_scheduler", "constant_lr")
def constant_lr(max_steps: int, factor: Share = 1 / 3, total_iters: Natural = 5) -> LRScheduler:
    """torch's ConstantLR: a lower rate at first, and then the optimizer's own.

    Args:
        factor: The share of the rate that the first steps get.
        total_iters: How many steps get that share.
    """
    return TorchSchedule(partial(lr_scheduler.ConstantLR, factor=factor, total_iters=total_iters))


@register("lr_scheduler", "linear_lr")
def linear_lr(
    max_steps: int,
    start_factor: Annotated[float, Range(0, 1, open_low=True)] = 1 / 3,
    end_factor: Share = 1.0,
    total_iters: Count = 5,
) -> LRScheduler:
    """torch's LinearLR: a straight line between two shares of the rate.

    Args:
        start_factor: The share at the first step.
        end_factor: The share at the end of the line, and after it.
        total_iters: The length of the line in steps.
    """
    return TorchSchedule(
        lambda optimizer: lr_scheduler.LinearLR(optimizer, start_factor, end_factor, total_iters)
    )


@register("lr_scheduler", "polynomial_lr")
def polynomial_lr(max_steps: int, total_iters: Count = 5, power: Positive = 1.0) -> LRScheduler:
    """torch's PolynomialLR: the rate falls to zero as (1 - progress) ** power.

    Args:
        total_iters: The number of steps after which it is zero.
    """
    return TorchSchedule(partial(lr_scheduler.PolynomialLR, total_iters=total_iters, power=power))


@register("lr_scheduler", "cosine_annealing_lr")
def cosine_annealing_lr(
    max_steps: int, T_max: Count | None = None, eta_min: NonNegative = 0.0
) -> LRScheduler:
    """torch's CosineAnnealingLR: the rate follows a cosine wave.

    Args:
        T_max: The steps from the highest rate to the lowest. By default they are all the steps.
        eta_min: The lowest rate.
    """
    return TorchSchedule(
        partial(lr_scheduler.CosineAnnealingLR, T_max=T_max or max_steps, eta_min=eta_min)
    )


@register("lr_scheduler", "cosine_annealing_warm_restarts")
def cosine_annealing_warm_restarts(
    max_steps: int, T_0: Count, T_mult: Count = 1, eta_min: NonNegative = 0.0
) -> LRScheduler:
    """torch's CosineAnnealingWarmRestarts: the rate falls along a cosine, again and again.

    Args:
        T_0: The number of steps before the first restart.
        T_mult: Each fall is this many times as long as the one before it.
        eta_min: The lowest rate.
    """
    return TorchSchedule(
        partial(lr_scheduler.CosineAnnealingWarmRestarts, T_0=T_0, T_mult=T_mult, eta_min=eta_min)
    )


@register("lr_scheduler", "cyclic_lr")
def cyclic_lr(
    max_steps: int,
    base_lr: NonNegative,
    max_lr: NonNegative | None = None,
    step_size_up: Count = 2000,
    step_size_down: Count | None = None,
    mode: Literal["triangular", "triangular2", "exp_range"] = "triangular",
    gamma: Positive = 1.0,
    cycle_momentum: bool = True,
    base_momentum: Fraction = 0.8,
    max_momentum: Fraction = 0.9,
) -> LRScheduler:
    """torch's CyclicLR: the rate rises and falls in straight lines.

    Args:
        base_lr: The lowest rate.
        step_size_up: The number of steps in which the rate rises.
        step_size_down: The number of steps in which it falls. By default they are as many.
        mode: `triangular2` halves the height of each cycle, and `exp_range` shrinks it by `gamma`.
        gamma: With `exp_range`, the factor by which the height shrinks in each step.
    """

    def make(optimizer: torch.optim.Optimizer) -> lr_scheduler.CyclicLR:
        return lr_scheduler.CyclicLR(
            optimizer,
            base_lr,
            optimizer.defaults["lr"] if max_lr is None else max_lr,
            step_size_up,
            step_size_down,
            mode,
            gamma,
            cycle_momentum=cycle_momentum,
            base_momentum=base_momentum,
            max_momentum=max_momentum,
        )

    return TorchSchedule(make, cycle_momentum)


@register("lr_scheduler", "one_cycle_lr")
def one_cycle_lr(
    max_steps: int,
    max_lr: NonNegative | None = None,
    total_steps: Count | None = None,
    pct_start: Share = 0.3,
    anneal_strategy: Literal["cos", "linear"] = "cos",
    cycle_momentum: bool = True,
    base_momentum: Fraction = 0.85,
    max_momentum: Fraction = 0.95,
    div_factor: Positive = 25.0,
    final_div_factor: Positive = 1e4,
    three_phase: bool = False,
) -> LRScheduler:
    """torch's OneCycleLR: the rate rises once, and then falls far below where it began.

    Args:
        total_steps: The length of the cycle. By default it is the stage's number of steps.
        pct_start: The share of the cycle in which the rate rises.
        anneal_strategy: Whether the rate moves along a cosine or along a straight line.
        div_factor: The highest rate is this many times the first.
        final_div_factor: The first rate is this many times the last.
        three_phase: Whether the rate first falls back as quickly as it rose.
    """

    def make(optimizer: torch.optim.Optimizer) -> lr_scheduler.OneCycleLR:
        return lr_scheduler.OneCycleLR(
            optimizer,
            optimizer.defaults["lr"] if max_lr is None else max_lr,
            total_steps or max_steps,
            pct_start=pct_start,
            anneal_strategy=anneal_strategy,
            cycle_momentum=cycle_momentum,
            base_momentum=base_momentum,
            max_momentum=max_momentum,
            div_factor=div_factor,
            final_div_factor=final_div_factor,
            three_phase=three_phase,
        )

    return TorchSchedule(make, cycle_momentum, total_steps or max_steps)


@register("lr_scheduler", "lambda_lr")
def lambda_lr(max_steps: int, lr_lambda: Sequence[NonNegative]) -> LRScheduler:
    """torch's LambdaLR: each step gets its own share of the rate.

    Args:
        lr_lambda: The function's value for each step from 0, which Jsonnet can compute.
    """
    return _from_values(lr_scheduler.LambdaLR, lr_lambda)


@register("lr_scheduler", "multiplicative_lr")
def multiplicative_lr(max_steps: int, lr_lambda: Sequence[NonNegative]) -> LRScheduler:
    """torch's MultiplicativeLR: each step's rate is a multiple of the one before it.

    Args:
        lr_lambda: The function's value for each step from 0. As in torch, the first is not used.
    """
    return _from_values(lr_scheduler.MultiplicativeLR, lr_lambda)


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


def _from_values(scheduler: Callable[..., Any], values: Sequence[float]) -> TorchSchedule:
    if not values:
        raise UserError("give a value for each step.", ".lr_lambda")
    return TorchSchedule(partial(scheduler, lr_lambda=values.__getitem__), length=len(values))


def _torch_schedule(config: Lazy[LRScheduler], max_steps: int) -> TorchSchedule:
    schedule = config.build(max_steps)
    if not isinstance(schedule, TorchSchedule):
        problem = "only torch's own schedulers that count steps can be combined, such as linear_lr."
        raise UserError(problem, config.place)
    return schedule
