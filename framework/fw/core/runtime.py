"""Where the mathematics runs: the device and its precision."""

import ctypes
import os
import platform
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

    @classmethod
    def start(cls, device: str = "auto", precision: Precision = "fp32") -> "Runtime":
        """Choose the device, and set the process up to compute on it."""
        runtime = cls(choose_device(device), precision)
        if runtime.device.type == "cpu":
            _keep_freed_memory()
        return runtime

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


def _keep_freed_memory() -> None:
    """glibc hands each large tensor back to the system, so every step pays to fault it in again."""
    tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not tuned:
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, 2**31 - 1)
