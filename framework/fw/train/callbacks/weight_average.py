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
        self.spare = {name: each.detach().clone() for name, each in self._weights.items()}
        """Whichever of the two the model does not hold at the moment."""

    @torch.no_grad()
    def update(self) -> None:
        self._updates += 1
        # Normalised as Adam's moments are, so that the untrained weights have no part in it.
        share = (1 - self._decay) / (1 - self._decay**self._updates)
        for name, weight in self._weights.items():
            local(self.spare[name]).lerp_(local(weight), share)

    @torch.no_grad()
    def swap(self) -> None:
        for name, weight in self._weights.items():
            held = local(weight).clone()
            local(weight).copy_(local(self.spare[name]))
            local(self.spare[name]).copy_(held)

    @contextmanager
    def applied(self) -> Iterator[None]:
        self.swap()
        try:
            yield
        finally:
            self.swap()

    def state_dict(self) -> dict[str, Any]:
        """While it is `applied`."""
        return {"updates": self._updates, "trained": self.spare}

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The model has come from the same checkpoint, so `spare` has the average already."""
        self._updates = state["updates"]
        for name, weight in self._weights.items():
            local(weight).copy_(local(own_part(state["trained"][name], weight)))
