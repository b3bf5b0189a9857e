"""Measuring a trainer's speed and memory between two reports."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from fw.train.training import Training

_GIB = 2**30


class Usage:
    """It is logged apart from the records, so that two runs of one experiment have equal ones."""

    def __init__(self, training: Training) -> None:
        self._training, self._runtime = training, training.runtime
        self._seconds, self._tokens = 0.0, 0

    @contextmanager
    def around_step(self) -> Iterator[None]:
        """Only steps count, and not evaluations or saves."""
        began = time.perf_counter()
        yield
        self._seconds += time.perf_counter() - began

    @contextmanager
    def around_evaluation(self) -> Iterator[None]:
        self._wait_for_device()
        yield

    around_save = around_evaluation

    def before_report(self) -> dict[str, float]:
        self._wait_for_device()
        self._training.context.log_usage(self._pop(self._training.tokens))
        return {}

    def _wait_for_device(self) -> None:
        """Before other work, which would otherwise hide the end of the last steps."""
        if self._runtime.device.type == "cuda":
            with self.around_step():
                torch.cuda.synchronize(self._runtime.device)

    def _pop(self, tokens: int) -> dict[str, float]:
        """`tokens` counts from when this was made. The memory is that of the rank with the most."""
        device, ranks = self._runtime.device, self._runtime.ranks
        values = {"usage/peak_memory_gib": max(ranks.gather(_peak_host_bytes())) / _GIB}
        if device.type == "cuda":
            peaks = ranks.gather(torch.cuda.max_memory_allocated(device))
            values["usage/peak_gpu_memory_gib"] = max(peaks) / _GIB
        if self._seconds and tokens > self._tokens:
            values["usage/tokens_per_second"] = (tokens - self._tokens) / self._seconds
        self._seconds, self._tokens = 0.0, tokens
        return values


def _peak_host_bytes() -> int:
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
