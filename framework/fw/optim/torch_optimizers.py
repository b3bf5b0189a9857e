"""The other optimizers of `torch.optim`, with torch's arguments and defaults."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from fw.config import Count, Fraction, NonNegative, Positive, UserError, register
from fw.optim.optimizers import Betas


@register("optimizer", "adadelta")
def adadelta(
    params: ParamsT,
    lr: NonNegative = 1.0,
    rho: Fraction = 0.9,
    eps: Positive = 1e-6,
    weight_decay: NonNegative = 0.0,
) -> torch.optim.Optimizer:
    """Adadelta, which scales each gradient by the size of the recent updates.

    Args:
        rho: The decay of the running means of squared gradients and squared updates.
    """
    return torch.optim.Adadelta(params, lr, rho, eps, weight_decay)


@register("optimizer", "adagrad")
def adagrad(
    params: ParamsT,
    lr: NonNegative = 1e-2,
    lr_decay: NonNegative = 0.0,
    weight_decay: NonNegative = 0.0,
    initial_accumulator_value: NonNegative = 0.0,
    eps: Positive = 1e-10,
) -> torch.optim.Optimizer:
    """Adagrad, which divides each gradient by the root of the sum of all its squares so far.

    Args:
        lr_decay: After t updates, the rate is divided by 1 + t times this.
        initial_accumulator_value: The sum of squares starts at this value.
    """
    return torch.optim.Adagrad(params, lr, lr_decay, weight_decay, initial_accumulator_value, eps)


@register("optimizer", "adamax")
def adamax(
    params: ParamsT,
    lr: NonNegative = 2e-3,
    betas: Betas = (0.9, 0.999),
    eps: Positive = 1e-8,
    weight_decay: NonNegative = 0.0,
) -> torch.optim.Optimizer:
    """Adam with a running maximum in the place of the mean of squared gradients."""
    return torch.optim.Adamax(params, lr, betas, eps, weight_decay)


@register("optimizer", "asgd")
def asgd(
    params: ParamsT,
    lr: NonNegative = 1e-2,
    lambd: NonNegative = 1e-4,
    alpha: NonNegative = 0.75,
    t0: NonNegative = 1e6,
    weight_decay: NonNegative = 0.0,
) -> torch.optim.Optimizer:
    """Averaged SGD. As in torch, its average stays in the optimizer; see `ema_decay`.

    Args:
        lambd: The decay of the weights, which also makes the rate fall.
        alpha: The power with which the rate falls.
        t0: The update at which the averaging begins.
    """
    return torch.optim.ASGD(params, lr, lambd, alpha, t0, weight_decay)


@register("optimizer", "nadam")
def nadam(
    params: ParamsT,
    lr: NonNegative = 2e-3,
    betas: Betas = (0.9, 0.999),
    eps: Positive = 1e-8,
    weight_decay: NonNegative = 0.0,
    momentum_decay: NonNegative = 4e-3,
    decoupled_weight_decay: bool = False,
) -> torch.optim.Optimizer:
    """Adam with Nesterov's momentum.

    Args:
        momentum_decay: How quickly the momentum rises to its full value.
    """
    return torch.optim.NAdam(
        params, lr, betas, eps, weight_decay, momentum_decay, decoupled_weight_decay
    )


@register("optimizer", "radam")
def radam(
    params: ParamsT,
    lr: NonNegative = 1e-3,
    betas: Betas = (0.9, 0.999),
    eps: Positive = 1e-8,
    weight_decay: NonNegative = 0.0,
    decoupled_weight_decay: bool = False,
) -> torch.optim.Optimizer:
    """Rectified Adam, which takes smaller steps while its estimate of the variance is poor."""
    return torch.optim.RAdam(params, lr, betas, eps, weight_decay, decoupled_weight_decay)


@register("optimizer", "rmsprop")
def rmsprop(
    params: ParamsT,
    lr: NonNegative = 1e-2,
    alpha: Fraction = 0.99,
    eps: Positive = 1e-8,
    weight_decay: NonNegative = 0.0,
    momentum: Fraction = 0.0,
    centered: bool = False,
) -> torch.optim.Optimizer:
    """RMSprop, which divides each gradient by the root of the running mean of its square.

    Args:
        alpha: The decay of that running mean.
        centered: Whether to divide by the gradient's standard deviation instead.
    """
    return torch.optim.RMSprop(params, lr, alpha, eps, weight_decay, momentum, centered)


@register("optimizer", "rprop")
def rprop(
    params: ParamsT,
    lr: NonNegative = 1e-2,
    etas: tuple[Positive, Positive] = (0.5, 1.2),
    step_sizes: tuple[Positive, Positive] = (1e-6, 50.0),
) -> torch.optim.Optimizer:
    """Rprop, which follows each gradient's sign with a step size for each weight.

    Args:
        lr: The first step size. Rprop then adapts it by itself, so it takes no schedule.
        etas: A step size's factors for when the sign changes, and for when it stays.
        step_sizes: The smallest and the largest step size.
    """
    return torch.optim.Rprop(params, lr, etas, step_sizes)


@register("optimizer", "sparse_adam")
class SparseAdam(torch.optim.SparseAdam):
    """Adam that leaves alone the rows whose gradient is zero, such as unused embeddings."""

    supports_sharding = False

    def __init__(
        self,
        params: ParamsT,
        lr: Positive = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: Positive = 1e-8,
    ) -> None:
        super().__init__(params, lr, betas, eps)

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    weight.grad = weight.grad.to_sparse(1)
        return super().step(closure)


@register("optimizer", "lbfgs")
class Lbfgs(torch.optim.LBFGS):
    """L-BFGS, with one iteration for each step and no line search. It needs large batches.

    Args:
        history_size: How many earlier updates its estimate of the curvature uses.
        tolerance_grad: There is no update while no gradient is larger than this.
    """

    supports_sharding = False

    def __init__(
        self,
        params: ParamsT,
        lr: NonNegative = 1.0,
        history_size: Count = 100,
        tolerance_grad: NonNegative = 1e-7,
    ) -> None:
        super().__init__(
            params, lr, max_iter=1, tolerance_grad=tolerance_grad, history_size=history_size
        )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.param_groups:
            raise UserError("L-BFGS takes one group. Give each other group its own optimizer.")
        super().add_param_group(param_group)

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        # The gradient is there already, and a single iteration makes no use of the loss.
        return super().step(closure or (lambda: 0.0))
