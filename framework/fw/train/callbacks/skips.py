"""Counting and explaining the updates that were skipped because their gradient was not finite."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from fw.core import Example
from fw.optim.gradients import GradientNorms
from fw.train.averages import Averages
from fw.train.training import MAIN, Training

log = logging.getLogger(__name__)

_EXAMPLES_SHOWN, _UPDATES_SHOWN = 32, 3
"""On the console. The run's log has them all."""


class SkippedUpdates:
    """It reads the gradient norms at each report, so a step never has to wait for the device."""

    def __init__(self, training: Training, averages: Averages) -> None:
        self._training, self._averages = training, averages
        self._precision = training.runtime.precision
        # In fp16 the loss scale first has to fall to what the model can bear.
        self._limit = 30 if self._precision == "fp16" else 10
        self._streaks: dict[str, int] = {}
        self._unread: list[tuple[int, Sequence[Example], GradientNorms]] = []
        self._explained, self._latest = 0, ""

    def after_step(self, step: int, values: Mapping[str, Any]) -> None:
        examples: list[Example] = []
        for feed in self._training.state.feeds:
            if feed.drawn:
                examples += feed.drawn
                feed.drawn.clear()
        for name, updater in self._training.updaters.items():
            self._unread += [(step, examples, norms) for norms in updater.gradient_norms]
            for norm in updater.pop_norms():
                self._averages.add({f"{name}/grad_norm": norm})
        if self._training.runtime.device.type == "cpu":
            self._explain()

    def before_report(self) -> dict[str, float]:
        self._explain()
        counts = {name: self._count(name) for name in self._training.updaters}
        return {f"{name}/skipped": count for name, count in counts.items() if count}

    @contextmanager
    def around_evaluation(self) -> Iterator[None]:
        self._explain()
        yield

    around_save = around_evaluation

    @contextmanager
    def around_stage(self) -> Iterator[None]:
        """A stage may be too short for the streak that would stop it."""
        yield
        steps = self._training.context.step
        # In fp16, the first updates are skipped as a matter of course.
        if steps and self._streaks.get(MAIN, 0) >= steps and self._precision != "fp16":
            raise FloatingPointError(
                f"in all {steps} steps the gradient was not finite, so nothing was trained. "
                f"Look for a fault in the loss or the data.\n{self._latest}"
            )

    def _explain(self) -> None:
        """Says of each skipped update since the last call what it was made from."""
        unread, self._unread = self._unread, []
        for step, examples, norms in unread:
            if not (names := norms.not_finite()):
                continue
            origins = list(dict.fromkeys(each.origin for each in examples if each.origin))
            origins = origins or [
                repr((each.prompt_text + each.target_text)[:40]) for each in examples
            ]
            self._latest = _describe(step, names, len(norms.parameters), origins, _EXAMPLES_SHOWN)
            # In fp16, overflows are how the loss scale finds its level.
            is_shown = self._explained < _UPDATES_SHOWN and self._precision != "fp16"
            self._explained += 1
            if is_shown:
                log.warning("%s", self._latest)
            if not is_shown or len(origins) > _EXAMPLES_SHOWN:
                whole = _describe(step, names, len(norms.parameters), origins, len(origins))
                log.info("%s", whole, extra={"file_only": True})

    def _count(self, updater: str) -> int:
        norms, step = self._averages.own(f"{updater}/grad_norm"), self._training.context.step
        skipped = 0
        for norm in norms:
            if math.isfinite(norm):
                streak = 0
            else:
                skipped += 1
                streak = self._streaks.get(updater, 0) + 1
            self._streaks[updater] = streak
            if streak >= self._limit:
                raise FloatingPointError(
                    f'by step {step}, {streak} updates of "{updater}" in a row had a gradient that '
                    "was not finite. None reached the weights. Look for a fault in the loss or the "
                    "data, or try a lower rate, a warm-up or another precision, with --redo.\n"
                    f"{self._latest}"
                )
        if skipped:
            log.warning(
                'Skipped %d of %d updates of "%s": the gradient was not finite.',
                skipped,
                len(norms),
                updater,
            )
        return skipped

    def state_dict(self) -> dict[str, int]:
        return dict(self._streaks)

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self._streaks = dict(state)


def _describe(
    step: int, names: Sequence[str], total: int, origins: Sequence[str], shown: int
) -> str:
    text = f"The gradient of step {step} is not finite. The first parameter that it reached"
    text += f", counting back from the loss, is {names[0]}"
    if len(names) > 1:
        text += f", and the last is {names[-1]} ({len(names)} of {total} in all)"
    if origins:
        text += f". The step's examples: {'; '.join(origins[:shown])}"
    if len(origins) > shown:
        text += f"; and {len(origins) - shown} more, which log.txt names"
    return f"{text}."
