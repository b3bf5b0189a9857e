"""The processes that share a run, as torchrun started them."""

import atexit
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar, cast

import attrs
import torch
import torch.distributed as dist

from fw.base.process import launched_ranks
from fw.config import UserError

T = TypeVar("T")

# The others wait while the main rank downloads or saves. A rank that dies is noticed at once.
_TIMEOUT = timedelta(hours=2)

_failed = False


@attrs.frozen
class Ranks:
    """Every rank must make the same calls in the same order. With one rank they cost nothing."""

    rank: int = 0
    size: int = 1
    _host_group: Any = None
    """For small values on the CPU, so that agreeing on them never waits for a GPU."""
    _duties: list[Callable[[], None]] = attrs.field(factory=list, init=False, eq=False)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            self._do_duties()
            dist.all_gather_object(values, value, self._host_group)
        return values

    def highest(self, values: list[int]) -> list[int]:
        """At each place, the highest of all ranks' values."""
        self._do_duties()
        return self._highest(values)

    def extremes(self, value: int) -> tuple[int, int]:
        """The lowest and the highest of all ranks' values. A duty may call this."""
        lowest, highest = self._highest([-value, value])
        return -lowest, highest

    @contextmanager
    def before_waiting(self, duty: Callable[[], None]) -> Iterator[None]:
        """Inside, a rank does this whenever it is about to wait for the others."""
        self._duties.append(duty)
        try:
            yield
        finally:
            self._duties.pop()

    def on_main(self, action: Callable[[], T]) -> T:
        """Only the main rank acts, as for writing a file. All wait, and get its result."""
        if self.size == 1:
            return action()
        try:
            outcome = action() if self.is_main else None
        except UserError as error:
            self.gather(error)
            raise
        outcome = self.gather(outcome)[0]
        if isinstance(outcome, UserError):
            raise outcome
        return cast(T, outcome)

    def _do_duties(self) -> None:
        for duty in self._duties[-1:]:
            duty()

    def _highest(self, values: list[int]) -> list[int]:
        if self.size == 1:
            return values
        tensor = torch.tensor(values, device="cpu")
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self._host_group)
        return tensor.tolist()


def _leave() -> None:
    # After a failure the other ranks may be inside a collective, and this would wait for them.
    if dist.is_initialized() and not _failed:
        dist.destroy_process_group()


@contextmanager
def noting_failure() -> Iterator[None]:
    global _failed
    try:
        yield
    except BaseException:
        _failed = True
        raise


@functools.cache
def join(device_type: str) -> Ranks:
    if launched_ranks() == 1:
        return Ranks()
    if not dist.is_initialized():
        dist.init_process_group("nccl" if device_type == "cuda" else "gloo", timeout=_TIMEOUT)
        atexit.register(_leave)
    host_group = dist.new_group(backend="gloo", timeout=_TIMEOUT)
    return Ranks(dist.get_rank(), dist.get_world_size(), host_group)
