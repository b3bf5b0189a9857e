"""The objective and its gradient at weights other than the model's own."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, Protocol, TypeVar, runtime_checkable

import torch

from fw.core import Batch, Model
from fw.core.labels import LabelModel
from fw.meta import second_order
from fw.train.algorithm_context import Training

Tensors = dict[str, torch.Tensor]
Result = TypeVar("Result")


class _Runner(torch.nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()


class Functional:
    """The model as a function of its trainable weights, for one episode.

    The model itself never changes: it works on copies of its buffers, which are then dropped.
    For an episode of so many `ways`, a classifier has an output layer that starts at zero.
    """

    def __init__(
        self, training: Training, trusted_functions: Sequence[str] = (), ways: int | None = None
    ) -> None:
        self._trusted = trusted_functions
        self._training, model = training, training.model
        self._runner = _Runner(model)
        self._buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
        self.weights: Tensors = {n: p for n, p in model.named_parameters() if p.requires_grad}
        self.head = model.episode_head(ways) if ways and isinstance(model, LabelModel) else {}
        self.weights |= {name: each.requires_grad_() for name, each in self.head.items()}
        # They get their gradient, but the objective always sees them as they are.
        self._of_objective = training._parts.parameters()
        self.weights |= self._of_objective
        self.scale = training.updater.scaled(torch.ones((), device=training.runtime.device))
        """What the updater expects gradients to be multiplied by. It is 1, except in fp16."""

    def gradient(
        self, weights: Tensors, batch: Batch, keep_graph: bool = False
    ) -> tuple[Mapping[str, torch.Tensor], Tensors]:
        """The objective's values, and the gradient of its loss for each of `weights` that it uses.

        With `keep_graph`, the gradient can be differentiated in its turn.
        """
        values, gradient = self.scaled_gradient(weights, batch, 1.0, keep_graph)
        if self._training.runtime.precision == "fp16":
            gradient = {name: each / self.scale for name, each in gradient.items()}
        return values, gradient

    def scaled_gradient(
        self, weights: Tensors, batch: Batch, share: float, keep_graph: bool = False
    ) -> tuple[Mapping[str, torch.Tensor], Tensors]:
        """The same times `share` and `scale`, which costs no copy when done to the loss."""
        training = self._training

        def work() -> tuple[Mapping[str, torch.Tensor], Tensors]:
            with training.runtime.autocast():
                values = training.objective(training.model, batch)
            if not values["loss"].requires_grad:
                return values, {}
            if keep_graph:
                second_order.check_graph(values["loss"], self._trusted)
            found = torch.autograd.grad(
                training.updater.scaled(values["loss"] * share),
                [self._of_objective.get(name, each) for name, each in weights.items()],
                create_graph=keep_graph,
                allow_unused=True,
            )
            used = {n: each for n, each in zip(weights, found, strict=True) if each is not None}
            return values, used

        # The backward pass runs inside too, in case the model recomputes a part of itself.
        with second_order.kernels() if keep_graph else nullcontext():
            return self.call(weights, work)

    def call(self, weights: Tensors, work: Callable[[], Result]) -> Result:
        """Inside `work`, the model has these weights."""
        every = self._buffers | self.head | weights
        swapped = {f"model.{n}": each for n, each in every.items() if n not in self._of_objective}
        result: Result = torch.func.functional_call(self._runner, swapped, (work,))
        return result


@runtime_checkable
class Adapts(Protocol):
    """A meta-learner that the evaluator `few_shot` can adapt a model with."""

    def adapted(self, model: Functional, support: Batch, /) -> Tensors:
        """`model.weights` after its inner steps on that batch."""


def leaves(weights: Tensors) -> Tensors:
    """The same values, cut off from how they were computed."""
    return {name: weight.detach().requires_grad_() for name, weight in weights.items()}
