"""Naming the parts of a step, so that a profile can say where its time goes."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

import torch

OTHER = "everything else"


class PhaseTimes:
    """The seconds of each phase, without those of the phases inside it."""

    def __init__(self, device: torch.device) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._device, self._open, self._since = device, [OTHER], 0.0

    @contextmanager
    def recording(self) -> Iterator[None]:
        token, self._since = _times.set(self), self._now()
        try:
            yield
        finally:
            self._charge()
            _times.reset(token)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self._charge()
        self._open.append(name)
        try:
            with torch.profiler.record_function(name):
                yield
        finally:
            self._charge()
            self._open.pop()

    def _charge(self) -> None:
        now = self._now()
        self.seconds[self._open[-1]] += now - self._since
        self._since = now

    def _now(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return time.perf_counter()


_times: ContextVar[PhaseTimes | None] = ContextVar("phase_times", default=None)


def phase(name: str) -> AbstractContextManager[None]:
    """It does nothing unless a profile is being made."""
    times = _times.get()
    return times.phase(name) if times else nullcontext()
