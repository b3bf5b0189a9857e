"""Reptile (Nichol et al., 2018)."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from fw.config import Count, NonNegative, register
from fw.core import Batch, Episode, InnerOptimizer
from fw.meta import inner_optimizers
from fw.meta.functional import Functional, Tensors, leaves
from fw.train.training import Training


@register("meta_learner", "reptile")
class Reptile:
    """Takes `inner_steps` steps on each of an episode's batches in turn, from θ to θ'.

    The gradient is θ - θ', so SGD at a rate of 0.1 moves a tenth of the way.

    Args:
        inner_lr: The rate of the inner steps, which are plain SGD.
        inner_optimizer: Another rule for the inner steps, in the place of `inner_lr`.
        inner_steps: The number of inner steps on a batch.
    """

    def __init__(
        self,
        training: Training,
        inner_lr: NonNegative | None = None,
        inner_optimizer: InnerOptimizer | None = None,
        inner_steps: Count = 1,
    ) -> None:
        self.training, self.inner_steps = training, inner_steps
        self.optimizer = inner_optimizers.choose(inner_lr, inner_optimizer)

    def __call__(self, episode: Episode) -> dict[str, torch.Tensor | float]:
        model = Functional(self.training, episode=episode)
        _, moved, losses = self._walk(model, [episode.inner, *episode.outer])
        moved = {name: each for name, each in moved.items() if name not in model.head}
        factor = model.scale * episode.share
        if moved:
            torch.autograd.backward(
                [model.weights[name] for name in moved], [each * factor for each in moved.values()]
            )
        return {
            "loss": torch.stack(losses).mean(),
            "inner_loss": losses[0],
            "outer_loss": torch.stack(losses[1:]).mean(),
            "inner_lr": self.optimizer.lr,
        }

    def adapted(self, model: Functional, support: Batch) -> Tensors:
        return self._walk(model, [support])[0]

    def _walk(
        self, model: Functional, batches: Sequence[Batch]
    ) -> tuple[Tensors, Tensors, list[torch.Tensor]]:
        """θ', θ - θ', and the loss on each batch before its steps."""
        weights, losses = leaves(model.weights), []
        states: dict[str, dict[str, Any]] = defaultdict(dict)
        # Summed on its own, since θ - θ' would lose most digits of a small step.
        moved: Tensors = {}
        for batch in batches:
            for step in range(self.inner_steps):
                values, gradient = model.gradient(weights, batch)
                if not step:
                    losses.append(values["loss"].detach())
                for name, each in gradient.items():
                    direction = self.optimizer(weights[name].detach(), each, states[name])
                    moved[name] = self.optimizer.lr * direction + moved.get(name, 0)
                weights |= leaves({n: model.weights[n].detach() - moved[n] for n in gradient})
        return weights, moved, losses
