"""`fw train --profile`: a trace of a few steps, and a summary of where their time goes."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from tabulate import tabulate

from fw.core import StageContext
from fw.core.runs.logged import Logged
from fw.core.runtime.phases import PhaseTimes

log = logging.getLogger(__name__)

_WARM_UP_STEPS, _PROFILED_STEPS, _OPERATORS_SHOWN = 2, 3, 10


class StepProfile:
    """Of the first steps that this attempt at a stage takes, after those that warm it up."""

    def __init__(self, context: StageContext, max_steps: int) -> None:
        self._context, self._on_gpu = context, context.runtime.device.type == "cuda"
        last = min(max_steps, context.step + _WARM_UP_STEPS + _PROFILED_STEPS)
        first = max(context.step, min(context.step + _WARM_UP_STEPS, last - 1))
        self._steps = range(first, last)
        self._phases = PhaseTimes(context.runtime.device)
        kinds = torch.profiler.ProfilerActivity
        self._activities = [kinds.CPU, kinds.CUDA] if self._on_gpu else [kinds.CPU]
        self._operators: dict[str, float] = {}

    @contextmanager
    def step(self) -> Iterator[None]:
        step = self._context.step
        if step not in self._steps:
            yield
            return
        with (
            torch.profiler.profile(activities=self._activities, acc_events=True) as profiler,
            self._phases.recording(),
        ):
            yield
        for event in profiler.key_averages():
            if event.key not in self._phases.seconds:
                own = event.self_device_time_total if self._on_gpu else event.self_cpu_time_total
                # On a GPU, an operator's time is also listed under the name of its kernel.
                if event.device_type == torch.autograd.DeviceType.CPU:
                    self._operators[event.key] = self._operators.get(event.key, 0) + own / 1e6
        if step == self._steps[-1] and self._context.runtime.ranks.is_main:
            self._report(profiler)

    def _report(self, profiler: torch.profiler.profile) -> None:
        trace = Logged(self._context.folder).path / "trace.json"
        trace.parent.mkdir(parents=True, exist_ok=True)
        profiler.export_chrome_trace(str(trace))
        total = sum(self._phases.seconds.values())
        log.info(
            "%s: a step takes %.1f ms under the profiler, in the mean of steps %d to %d.\n"
            "%s\n\n%s\n"
            "The trace of the last one is %s. Perfetto and chrome://tracing open it.",
            self._context.id,
            1000 * total / len(self._steps),
            self._steps[0] + 1,
            self._steps[-1] + 1,
            self._table("phase", self._phases.seconds, total),
            self._table("operator", self._operators, total),
            trace,
        )

    def _table(self, heading: str, seconds: Mapping[str, float], total: float) -> str:
        longest = sorted(seconds.items(), key=lambda pair: -pair[1])[:_OPERATORS_SHOWN]
        rows = [
            (name, 1000 * each / len(self._steps), 100 * each / total) for name, each in longest
        ]
        return str(tabulate(rows, [heading, "ms", "%"], "plain", floatfmt=".1f"))
