"""Where the mathematics runs: the device, its precision, and the other ranks."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, TypeVar

import attrs
import torch

from fw.base.errors import Interrupted
from fw.base.process import launched_ranks
from fw.config import UserError
from fw.core.runtime.ranks import Ranks, join
from fw.core.runtime.signals import Signals

log = logging.getLogger(__name__)

Precision = Literal["auto", "fp32", "tf32", "bf16", "fp16"]
Parallel = Literal["ddp", "fsdp"]
Item = TypeVar("Item")
Result = TypeVar("Result")

_HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}


@attrs.frozen
class Runtime:
    device: torch.device = attrs.field(factory=lambda: torch.device("cpu"))
    precision: Precision = "fp32"
    parallel: Parallel = "ddp"
    ranks: Ranks = attrs.field(factory=Ranks)
    signals: Signals = attrs.field(factory=Signals)

    @classmethod
    def start(
        cls, device: str = "auto", precision: Precision = "auto", parallel: Parallel = "ddp"
    ) -> "Runtime":
        """Choose the device, set the process up to compute on it, and join the other ranks."""
        chosen = choose_device(device)
        modern = chosen.type == "cuda" and torch.cuda.get_device_capability(chosen) >= (8, 0)
        if precision == "tf32" and not modern:
            log.warning("This device has no tf32, so fp32 is used.")
            precision = "fp32"
        if precision == "auto":
            precision = "bf16" if modern else "fp32"
        if chosen.type == "cuda":
            torch.cuda.set_device(chosen)
            torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
        return cls(chosen, precision, parallel, join(chosen.type))

    def autocast(self) -> AbstractContextManager[Any]:
        """For forward passes only: around a whole step, its cache would serve stale weights."""
        half = _HALF.get(self.precision)
        return torch.autocast(self.device.type, half, enabled=half is not None)

    def signalled(self) -> int:
        """The number of a signal that any rank is holding back, or 0. All ranks must ask."""
        return self.ranks.highest([self.signals.pending or 0])[0]

    def stop_if_signalled(self) -> None:
        if number := self.signalled():
            raise Interrupted(number)

    def share_out(self, work: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
        """Each item is worked on by one rank, and every rank gets every result, in order."""
        for start in range(0, len(items), self.ranks.size):
            self.stop_if_signalled()
            mine = items[start + self.ranks.rank :][:1]
            for results in self.ranks.gather([work(item) for item in mine]):
                yield from results


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device(name)
    kind, _, given = name.partition(":")
    if kind != "cuda" or not (name == "cuda" or given.isdigit()):
        raise UserError(f'unknown device "{name}". Use auto, cpu, cuda or cuda:N.', "device")
    if given and launched_ranks() > 1:
        raise UserError(
            "each rank takes its own GPU. Use cuda, and CUDA_VISIBLE_DEVICES.", "device"
        )
    index = int(given or os.environ.get("LOCAL_RANK", "0"))
    if index >= (count := torch.cuda.device_count()):
        raise UserError(
            f"cannot use cuda:{index}: torch {torch.__version__} finds {count} CUDA devices. "
            + ("Use a lower number, or fewer ranks." if count else "Try --device cpu."),
            "device",
        )
    return torch.device("cuda", index)
