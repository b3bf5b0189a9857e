"""Counting the updates that were skipped because their gradient was not finite."""

import logging
import math
from collections.abc import Mapping, Sequence

log = logging.getLogger(__name__)


class SkippedUpdates:
    """It reads the gradient norms at each report, so a step never has to wait for the device."""

    def __init__(self, precision: str) -> None:
        # In fp16 the loss scale first has to fall to what the model can bear.
        self._limit = 30 if precision == "fp16" else 10
        self._precision = precision
        self._streaks: dict[str, int] = {}

    def count(self, updater: str, norms: Sequence[float], step: int) -> int:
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
                    "data, or try a lower rate, a warm-up or another precision, with --redo."
                )
        if skipped:
            log.warning(
                'Skipped %d of %d updates of "%s": the gradient was not finite.',
                skipped,
                len(norms),
                updater,
            )
        return skipped

    def check_progress(self, updater: str, steps: int) -> None:
        """A stage may be too short for the streak that would stop it."""
        # In fp16, the first updates are skipped as a matter of course.
        if steps and self._streaks.get(updater, 0) >= steps and self._precision != "fp16":
            raise FloatingPointError(
                f"in all {steps} steps the gradient was not finite, so nothing was trained. "
                "Look for a fault in the loss or the data."
            )

    def state_dict(self) -> dict[str, int]:
        return dict(self._streaks)

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self._streaks = dict(state)
