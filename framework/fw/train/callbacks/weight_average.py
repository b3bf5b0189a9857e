"""An exponential moving average of the weights that train."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from fw.optim.gradients import local, own_part


class WeightAverage:
    """It takes the place of the model's weights while those are evaluated or saved.

    So a checkpoint's model is the average, for whoever reads it, and the weights that go on
    training are part of the trainer's state.
    """

    def __init__(self, model: torch.nn.Module, decay: float) -> None:
        self._decay, self._updates = decay, 0
        self._weights = {
            name: each for name, each in model.named_parameters() if each.requires_grad
        }
        self._spare = {name: each.detach().clone() for name, each in self._weights.items()}
        """Whichever of the two the model does not hold at the moment."""

    @torch.no_grad()
    def after_step(self, step: int, values: Mapping[str, Any]) -> None:
        self._updates += 1
        # Normalised as Adam's moments are, so that the untrained weights have no part in it.
        share = (1 - self._decay) / (1 - self._decay**self._updates)
        for name, weight in self._weights.items():
            local(self._spare[name]).lerp_(local(weight), share)

    @torch.no_grad()
    def _swap(self) -> None:
        for name, weight in self._weights.items():
            held = local(weight).clone()
            local(weight).copy_(local(self._spare[name]))
            local(self._spare[name]).copy_(held)

    @contextmanager
    def around_evaluation(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    around_save = around_evaluation

    @contextmanager
    def around_stage(self) -> Iterator[None]:
        yield
        self._swap()  # the next stage gets the average

    def state_dict(self) -> dict[str, Any]:
        """While the model holds the average."""
        return {"updates": self._updates, "trained": self._spare}

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The model has come from the same checkpoint, so `_spare` has the average already."""
        self._updates = state["updates"]
        for name, weight in self._weights.items():
            local(weight).copy_(local(own_part(state["trained"][name], weight)))
