"""Where the mathematics runs: the device and its precision."""

from contextlib import AbstractContextManager
from typing import Any, Literal

import attrs
import torch

from fw.config import UserError

Precision = Literal["fp32", "bf16"]


@attrs.frozen
class Runtime:
    device: torch.device = attrs.field(factory=lambda: torch.device("cpu"))
    precision: Precision = "fp32"

    def autocast(self) -> AbstractContextManager[Any]:
        """For forward passes only: around a whole step, its cache would serve stale weights."""
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.precision == "bf16")


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.partition(":")
    if name != "cpu" and (kind != "cuda" or not (name == "cuda" or index.isdigit())):
        raise UserError(f'unknown device "{name}". Use auto, cpu, cuda or cuda:N.', "device")
    if kind == "cuda" and int(index or 0) >= (count := torch.cuda.device_count()):
        raise UserError(
            f'cannot use "{name}": torch {torch.__version__} finds {count} CUDA devices. '
            "Try --device cpu.",
            "device",
        )
    return torch.device(name)
