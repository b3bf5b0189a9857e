"""Running trials as `fw train` processes, one on each device.

So a crash ends one trial only, and each stays a whole run of its own.
"""

import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path

import attrs

from fw.base.process import LAUNCHED, usable_cores
from fw.core import Run
from fw.experiment.plan import Plan
from fw.sweep import sharing

log = logging.getLogger(__name__)


@attrs.frozen(eq=False)
class Trial:
    path: Path
    words: Sequence[str]
    """The options of its `fw train`."""
    plan: Plan


class _Worker:
    def __init__(self, trial: Trial, device: str | None, threads: int | None) -> None:
        self.trial = trial
        command = [sys.executable, "-P", "-m", "fw", "train", *trial.words]
        defaults = {"OMP_NUM_THREADS": str(threads)} if threads else {}
        self.process = subprocess.Popen(
            [*command, *(["--device", device] if device else [])],
            env=defaults | os.environ | {LAUNCHED: "1"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
        )
        self._relay = threading.Thread(target=self._relay_messages, daemon=True)
        self._relay.start()

    def _relay_messages(self) -> None:
        for line in self.process.stderr or ():
            log.info("[%s] %s", self.trial.path.name, line.rstrip())

    def wait(self) -> int:
        status = self.process.wait()
        self._relay.join(5)
        return status


def run_trials(trials: Sequence[Trial], devices: Sequence[str | None]) -> list[Trial]:
    """Returns those that failed."""
    waiting, failed = list(trials), []
    working: dict[int, _Worker] = {}
    threads = max(1, usable_cores() // len(devices)) if len(devices) > 1 else None
    try:
        while waiting or working:
            for slot, device in enumerate(devices):
                if slot in working and working[slot].process.poll() is not None:
                    worker = working.pop(slot)
                    if status := worker.wait():
                        log.warning("%s failed with status %d.", worker.trial.path.name, status)
                        failed.append(worker.trial)
                    elif not _has_finished(worker.trial):
                        log.warning("%s ended before it had finished.", worker.trial.path.name)
                        failed.append(worker.trial)
                busy = [worker.trial for worker in working.values()]
                if slot not in working and (trial := _next_trial(waiting, busy)):
                    working[slot] = _Worker(trial, device, threads)
            time.sleep(0.2)
    finally:
        for worker in working.values():
            worker.process.terminate()  # so it saves
        for worker in working.values():
            worker.wait()
    return failed


def _has_finished(trial: Trial) -> bool:
    """`os._exit(0)` cannot be caught in the process that calls it."""
    return (trial.path / "run.json").exists() and Run(trial.path).info["status"] == "finished"


def _next_trial(waiting: list[Trial], busy: Sequence[Trial]) -> Trial | None:
    """The first that would not repeat a stage which a busy trial has yet to finish."""
    for trial in waiting:
        if not trial.path.exists():
            if any(
                sharing.in_common(trial.plan, other.plan)
                > len(sharing.finished_elsewhere(trial.plan, [other.path]))
                for other in busy
            ):
                continue
            if stages := sharing.finished_elsewhere(trial.plan, trial.path.parent.glob("[!.]*")):
                sharing.begin_with(stages, trial.plan, trial.path)
                names, source = ", ".join(stage.id for stage in stages), stages[0].path.parents[1]
                log.info("[%s] Taking over %s from %s.", trial.path.name, names, source.name)
        waiting.remove(trial)
        return trial
    return None
