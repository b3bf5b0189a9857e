"""Seeds, and the state of the global random generators."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import attrs
import numpy as np
import torch

from fw.core.runtime.devices import Runtime


def derive_seed(*keys: int | str) -> int:
    """A seed that depends on every key, and is the same in any process."""
    return int.from_bytes(hashlib.sha256(repr(keys).encode()).digest()[:8]) >> 1


@attrs.frozen
class Seeds:
    """Separate streams for initialisation, data order, and the model's noise such as dropout."""

    init: int = 0
    data: int = 0
    model: int = 0

    def for_stage(self, stage_id: str) -> "Seeds":
        seeds = attrs.asdict(self)
        return Seeds(**{name: derive_seed(seed, name, stage_id) for name, seed in seeds.items()})


class GlobalRandom:
    """The generators of Python, NumPy and torch."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def seed(self, seed: int) -> None:
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.manual_seed(seed)

    def state_dict(self) -> dict[str, Any]:
        state = {
            "python": random.getstate(),
            "numpy": np.random.get_state(),
            "torch": torch.get_rng_state(),
        }
        if self.device.type == "cuda":
            state["cuda"] = torch.cuda.get_rng_state(self.device)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        torch.set_rng_state(state["torch"])
        if self.device.type == "cuda" and "cuda" in state:
            torch.cuda.set_rng_state(state["cuda"], self.device)


class TrainingRandom:
    """Each rank's generators. A rank that the checkpoint did not have starts a new stream."""

    def __init__(self, runtime: Runtime, seed: int, step: int) -> None:
        self._ranks, self._own = runtime.ranks, GlobalRandom(runtime.device)
        self._own.seed(seed if self._ranks.is_main else derive_seed(seed, self._ranks.rank, step))

    def state_dict(self) -> list[dict[str, Any]]:
        return self._ranks.gather(self._own.state_dict())

    def load_state_dict(self, states: list[dict[str, Any]]) -> None:
        if self._ranks.rank < len(states):
            self._own.load_state_dict(states[self._ranks.rank])


@contextmanager
def private_random(device: torch.device, seed: int | None = None) -> Iterator[None]:
    """Whatever is drawn inside leaves the generators outside as they were."""
    generators = GlobalRandom(device)
    outside = generators.state_dict()
    if seed is not None:
        generators.seed(seed)
    try:
        yield
    finally:
        generators.load_state_dict(outside)
