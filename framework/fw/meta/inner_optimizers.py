"""Update rules for the inner steps, through which a meta-gradient can pass."""

from typing import Any

import attrs
import torch

from fw.config import Fraction, NonNegative, Positive, UserError, register
from fw.core import InnerOptimizer


@register("inner_optimizer", "sgd")
@attrs.frozen
class InnerSGD:
    """Gradient descent, with momentum as in torch's SGD."""

    lr: NonNegative = 1e-3
    """The size of an inner step."""
    momentum: Fraction = 0.0
    """The share of the last inner step's direction that the next one keeps."""

    def __call__(
        self, weight: torch.Tensor, gradient: torch.Tensor, state: dict[str, Any]
    ) -> torch.Tensor:
        if not self.momentum:
            return gradient
        state["velocity"] = gradient + self.momentum * state.get("velocity", 0)
        return state["velocity"]


@register("inner_optimizer", "adam")
@attrs.frozen
class InnerAdam:
    """Adam, with eps squared under the root, where it keeps the derivative at zero finite."""

    lr: NonNegative = 1e-3
    """The size of an inner step."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    """The decays of the running means of the gradient and of its square."""
    eps: Positive = 1e-8
    """It is added to the denominator, to keep a step finite."""

    def __call__(
        self, weight: torch.Tensor, gradient: torch.Tensor, state: dict[str, Any]
    ) -> torch.Tensor:
        (first, second), step = self.betas, state.get("step", 0) + 1
        mean = first * state.get("mean", 0) + (1 - first) * gradient
        square = second * state.get("square", 0) + (1 - second) * gradient.square()
        state.update(step=step, mean=mean, square=square)
        deviation = (square / (1 - second**step) + self.eps**2).sqrt()
        return torch.div(mean / (1 - first**step), deviation)


def choose(inner_lr: float | None, inner_optimizer: InnerOptimizer | None) -> InnerOptimizer:
    if inner_lr is None:
        return inner_optimizer or InnerSGD()
    if inner_optimizer is not None:
        problem = "this is short for plain SGD. With an inner_optimizer, give that its own lr."
        raise UserError(problem, ".inner_lr")
    return InnerSGD(inner_lr)
