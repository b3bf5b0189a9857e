"""The built-in optimizers."""

from collections.abc import Callable

import torch
from torch.optim.optimizer import ParamsT

from fw.config import Fraction, NonNegative, Positive, register, with_defaults
from fw.core.kinds import Optimizer

Betas = tuple[Fraction, Fraction]


def supports_sharding(optimizer: torch.optim.Optimizer) -> bool:
    if isinstance(optimizer, torch.optim.Adafactor):  # its means run over whole rows
        return False
    return with_defaults(Optimizer, optimizer).supports_sharding


def skips_on_device(optimizer: torch.optim.Optimizer) -> bool:
    """Whether its step does nothing when `found_inf` is set, as torch's `GradScaler` expects."""
    has_fused_form = isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW | torch.optim.SGD)
    return has_fused_form and bool(optimizer.defaults.get("fused"))


@register("optimizer", "adamw")
def adamw(
    params: ParamsT,
    lr: NonNegative = 1e-3,
    betas: Betas = (0.9, 0.999),
    eps: Positive = 1e-8,
    weight_decay: NonNegative = 0.01,
    amsgrad: bool = False,
) -> torch.optim.Optimizer:
    """Adam with decoupled weight decay, in torch's fused kernel."""
    return torch.optim.AdamW(params, lr, betas, eps, weight_decay, amsgrad, fused=True)


@register("optimizer", "adam")
def adam(
    params: ParamsT,
    lr: NonNegative = 1e-3,
    betas: Betas = (0.9, 0.999),
    eps: Positive = 1e-8,
    weight_decay: NonNegative = 0.0,
    amsgrad: bool = False,
) -> torch.optim.Optimizer:
    """Adam, in torch's fused kernel. Weight decay is added to the gradient."""
    return torch.optim.Adam(params, lr, betas, eps, weight_decay, amsgrad, fused=True)


@register("optimizer", "sgd")
def sgd(
    params: ParamsT,
    lr: NonNegative = 1e-3,
    momentum: Fraction = 0.0,
    nesterov: bool = False,
    weight_decay: NonNegative = 0.0,
    dampening: Fraction = 0.0,
) -> torch.optim.Optimizer:
    """Stochastic gradient descent.

    Args:
        dampening: The share of each new gradient that is kept out of the momentum.
    """
    return torch.optim.SGD(params, lr, momentum, dampening, weight_decay, nesterov)


@register("optimizer", "adafactor")
def adafactor(
    params: ParamsT,
    lr: NonNegative = 1e-2,
    beta2_decay: float = -0.8,
    clip_threshold: Positive = 1.0,
    weight_decay: NonNegative = 0.0,
) -> torch.optim.Optimizer:
    """torch's Adafactor. A step is min(lr, 1/sqrt(t)) times the parameter's own scale.

    Args:
        beta2_decay: At update t, the decay of the squared gradients' means is 1 - t ** this.
        clip_threshold: An update whose root mean square is larger is scaled down to this.
    """
    return torch.optim.Adafactor(
        params, lr, beta2_decay, d=clip_threshold, weight_decay=weight_decay
    )


@register("optimizer", "lamb")
class Lamb(torch.optim.Optimizer):
    """LAMB (You et al., 2020): Adam's update, scaled for each tensor by |weight| / |update|."""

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
