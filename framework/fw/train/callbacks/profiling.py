"""`fw train --profile`: a trace of a few steps, and a summary of where their time goes."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from tabulate import tabulate

from fw.core.runs.logged import Logged
from fw.train.training import Training

log = logging.getLogger(__name__)

_WARM_UP_STEPS, _PROFILED_STEPS, _OPERATORS_SHOWN = 2, 3, 10
_OTHER = "everything else"
_PHASES = (
    "batching",
    "sampling",
    "forward pass",
    "backward pass",
    "reducing and clipping",
    "optimizer",
    _OTHER,
)
"""The names that fw gives to `torch.profiler.record_function`."""


class StepProfile:
    """Of the first steps that this attempt at a stage takes, after those that warm it up."""

    def __init__(self, training: Training) -> None:
        context, max_steps = training.context, training.max_steps
        self._context, self._on_gpu = context, context.runtime.device.type == "cuda"
        last = min(max_steps, context.step + _WARM_UP_STEPS + _PROFILED_STEPS)
        first = max(context.step, min(context.step + _WARM_UP_STEPS, last - 1))
        self._steps = range(first, last)
        kinds = torch.profiler.ProfilerActivity
        self._activities = [kinds.CPU, kinds.CUDA] if self._on_gpu else [kinds.CPU]
        self._phases: dict[str, float] = defaultdict(float)
        self._operators: dict[str, float] = defaultdict(float)
        self._unreported: tuple[torch.profiler.profile, int] | None = None
        """The newest profile, and its step."""

    @contextmanager
    def around_step(self) -> Iterator[None]:
        step = self._context.step
        if step not in self._steps:
            yield
            return
        with (
            torch.profiler.profile(activities=self._activities, acc_events=True) as profiler,
            torch.profiler.record_function(_OTHER),
        ):
            yield
        self._add(profiler.events())
        self._unreported = profiler, step
        if step == self._steps[-1]:
            self._report()

    @contextmanager
    def around_stage(self) -> Iterator[None]:
        yield
        self._report()  # it may have stopped early

    def _add(self, events: Any) -> None:
        """Each event's own time goes to the innermost phase in which it began, on any thread."""
        # On a GPU, an operator's time is also listed under the name of its kernel.
        events = [each for each in events if each.device_type == torch.autograd.DeviceType.CPU]
        phases = [each for each in events if each.name in _PHASES]
        phases.sort(key=lambda each: each.time_range.elapsed_us())
        for event in events:
            own = event.self_device_time_total if self._on_gpu else event.self_cpu_time_total
            began = event.time_range.start
            around = (p.name for p in phases if p.time_range.start <= began <= p.time_range.end)
            self._phases[next(around, _OTHER)] += own / 1e6
            if event.name not in _PHASES:
                self._operators[event.name] += own / 1e6

    def _report(self) -> None:
        newest, self._unreported = self._unreported, None
        if not (newest and self._context.runtime.ranks.is_main):
            return
        profiler, step = newest
        self._steps = range(self._steps.start, step + 1)
        trace = Logged(self._context.folder).path / "trace.json"
        trace.parent.mkdir(parents=True, exist_ok=True)
        profiler.export_chrome_trace(str(trace))
        total = sum(self._phases.values())
        log.info(
            "%s: a step takes %.1f ms%s under the profiler, in the mean of steps %d to %d.\n"
            "%s\n\n%s\n"
            "The trace of the last one is %s. Perfetto and chrome://tracing open it.",
            self._context.id,
            1000 * total / len(self._steps),
            " of the GPU's time" if self._on_gpu else "",
            self._steps[0] + 1,
            self._steps[-1] + 1,
            self._table("phase", self._phases, total),
            self._table("operator", self._operators, total),
            trace,
        )

    def _table(self, heading: str, seconds: Mapping[str, float], total: float) -> str:
        longest = sorted(seconds.items(), key=lambda pair: -pair[1])[:_OPERATORS_SHOWN]
        rows = [
            (name, 1000 * each / len(self._steps), 100 * each / (total or 1))
            for name, each in longest
        ]
        return str(tabulate(rows, [heading, "ms", "%"], "plain", floatfmt=".1f"))
