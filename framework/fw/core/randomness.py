"""Seeds, and the state of the global random generators."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import attrs
import numpy as np
import torch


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
    """The generators of Python, NumPy and torch, as one part of a checkpoint."""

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
