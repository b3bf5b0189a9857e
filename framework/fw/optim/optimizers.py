"""The optimizers of `torch.optim`, with torch's arguments and defaults, and LAMB."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import optim
from torch.optim.optimizer import ParamsT

from fw.config import Count, Fraction, NonNegative, Positive, UserError, register
from fw.optim.torch_signatures import Arguments, with_signature

Betas = tuple[Fraction, Fraction]


def supports_sharding(optimizer: optim.Optimizer) -> bool:
    # Adafactor's means run over whole rows.
    return getattr(optimizer, "supports_sharding", not isinstance(optimizer, optim.Adafactor))


def skips_on_device(optimizer: optim.Optimizer) -> bool:
    """Whether its step does nothing when `found_inf` is set, as torch's `GradScaler` expects."""
    has_fused_form = isinstance(optimizer, optim.Adam | optim.AdamW | optim.SGD)
    return has_fused_form and bool(optimizer.defaults.get("fused"))


class SparseAdam(optim.SparseAdam):
    supports_sharding = False

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    weight.grad = weight.grad.to_sparse(1)
        return super().step(closure)


class Lbfgs(optim.LBFGS):
    supports_sharding = False

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.param_groups:
            raise UserError("L-BFGS takes one group. Give each other group its own optimizer.")
        super().add_param_group(param_group)

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        # The gradient is there already, and a single iteration makes no use of the loss.
        return super().step(closure or (lambda: 0.0))


_FROM_TORCH: dict[str, tuple[Callable[..., optim.Optimizer], str]] = {
    "adadelta": (optim.Adadelta, "Adadelta, which scales a gradient by the recent updates' size."),
    "adagrad": (optim.Adagrad, "Adagrad, which divides by the root of all squared gradients' sum."),
    "adam": (partial(optim.Adam, fused=True), "Adam, fused. Weight decay joins the gradient."),
    "adamax": (optim.Adamax, "Adam with a running maximum for the mean of squared gradients."),
    "adamw": (partial(optim.AdamW, fused=True), "Adam with decoupled weight decay, fused."),
    "asgd": (optim.ASGD, "Averaged SGD. Its average stays in the optimizer; see `ema_decay`."),
    "lbfgs": (
        partial(Lbfgs, max_iter=1),
        "L-BFGS, with one iteration for each step and no line search. It needs large batches.",
    ),
    "nadam": (optim.NAdam, "Adam with Nesterov's momentum."),
    "radam": (optim.RAdam, "Rectified Adam, whose steps are smaller while the variance is unsure."),
    "rmsprop": (
        optim.RMSprop,
        "RMSprop, which divides by the gradient's running root mean square.",
    ),
    "rprop": (optim.Rprop, "Rprop, which follows gradients' signs, with a step size for each."),
    "sgd": (optim.SGD, "Stochastic gradient descent."),
    "sparse_adam": (SparseAdam, "Adam that leaves alone each row whose gradient is zero."),
}
_ARGUMENTS: Arguments = {
    "lr": (NonNegative, "The learning rate, which is the peak of any schedule."),
    "betas": (Betas, "The decays of the running means of the gradient and of its square."),
    "eps": (Positive, "It is added to a denominator, to keep an update finite."),
    "weight_decay": (NonNegative, "How strongly the weights are pulled towards zero."),
    "decoupled_weight_decay": (
        bool,
        "Whether the decay shrinks the weights directly, as in AdamW.",
    ),
    "amsgrad": (bool, "Whether to divide by the largest mean of squares so far, as AMSGrad does."),
    "momentum": (Fraction, "The decay of the running sum or mean of the gradient."),
    "adadelta.rho": (Fraction, "The decay of the means of squared gradients and squared updates."),
    "adagrad.lr_decay": (NonNegative, "After t updates, the rate is divided by 1 + t times this."),
    "adagrad.initial_accumulator_value": (NonNegative, "The sum of squares starts at this value."),
    "asgd.lambd": (NonNegative, "The decay of the weights, which also makes the rate fall."),
    "asgd.alpha": (NonNegative, "The power with which the rate falls."),
    "asgd.t0": (NonNegative, "The update at which the averaging begins."),
    "lbfgs.history_size": (Count, "How many earlier updates its estimate of the curvature uses."),
    "lbfgs.tolerance_grad": (NonNegative, "There is no update while no gradient is above this."),
    "nadam.momentum_decay": (NonNegative, "How quickly the momentum rises to its full value."),
    "rmsprop.alpha": (Fraction, "The decay of the running mean of squares."),
    "rmsprop.centered": (bool, "Whether to divide by the gradient's standard deviation instead."),
    "rprop.lr": (NonNegative, "The first step size. Rprop then adapts it, and takes no schedule."),
    "rprop.etas": (
        tuple[Positive, Positive],
        "A step size's factors for when the sign changes, and for when it stays.",
    ),
    "rprop.step_sizes": (tuple[Positive, Positive], "The smallest and the largest step size."),
    "sgd.dampening": (Fraction, "The share of each new gradient that is kept out of the momentum."),
    "sgd.nesterov": (bool, "Whether the update looks one step ahead along the momentum."),
    "sparse_adam.lr": (Positive, "The learning rate, which is the peak of any schedule."),
}


def _build(torch_class: Any, params: ParamsT, settings: dict[str, Any]) -> Any:
    return torch_class(params, **settings)


for _name, (_class, _summary) in _FROM_TORCH.items():
    register("optimizer", _name)(with_signature(_build, _class, _name, _summary, _ARGUMENTS))


@register("optimizer", "adafactor")
def adafactor(
    params: ParamsT,
    lr: NonNegative = 1e-2,
    beta2_decay: float = -0.8,
    clip_threshold: Positive = 1.0,
    weight_decay: NonNegative = 0.0,
) -> optim.Optimizer:
    """torch's Adafactor. A step is min(lr, 1/sqrt(t)) times the parameter's own scale.

    Args:
        beta2_decay: At update t, the decay of the squared gradients' means is 1 - t ** this.
        clip_threshold: An update whose root mean square is larger is scaled down to this.
        lr: The learning rate, which is the peak of any schedule.
        weight_decay: How strongly the weights are pulled towards zero.
    """
    return optim.Adafactor(params, lr, beta2_decay, d=clip_threshold, weight_decay=weight_decay)


@register("optimizer", "lamb")
class Lamb(optim.Optimizer):
    """LAMB (You et al., 2020): Adam's update, scaled for each tensor by |weight| / |update|.

    Args:
        lr: The learning rate, which is the peak of any schedule.
        betas: The decays of the running means of the gradient and of its square.
        eps: It is added to a denominator, to keep an update finite.
        weight_decay: How strongly the weights are pulled towards zero.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: NonNegative = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: Positive = 1e-6,
        weight_decay: NonNegative = 0.0,
    ) -> None:
        super().__init__(
            params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        )

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> None:  # type: ignore[override]
        if closure is not None:
            raise TypeError("Lamb takes no closure")
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                state = self.state[weight]
                if not state:
                    state.update(
                        step=0, mean=torch.zeros_like(weight), square=torch.zeros_like(weight)
                    )
                state["step"] += 1
                mean = state["mean"].lerp_(weight.grad, 1 - beta1) / (1 - beta1 ** state["step"])
                square = state["square"].lerp_(weight.grad.square(), 1 - beta2)
                deviation = (square / (1 - beta2 ** state["step"])).sqrt_().add_(group["eps"])
                update = mean.div_(deviation).add_(weight, alpha=group["weight_decay"])
                weight_norm, update_norm = weight.norm(), update.norm()
                defined = (weight_norm > 0) & (update_norm > 0)
                trust = torch.where(defined, weight_norm / update_norm, 1.0)
                weight.sub_(update.mul_(trust), alpha=group["lr"])
