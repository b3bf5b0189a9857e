"""The unusual conditions that the checks run an experiment under."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from fw.config import DataKey
from fw.core import StageContext
from fw.core.runs import storage
from fw.core.runs.checkpoints import Checkpoints
from fw.evaluation import score
from fw.evaluation.batch_decoding import JOURNAL, Generation
from fw.evaluation.loss_evaluator import Loss
from fw.experiment.runner import Runner
from fw.optim import Updater
from fw.optim.muon import Muon
from fw.stages.evaluate import Evaluate
from fw.testing.dropout import without_dropout
from fw.train import Trainer
from fw.train.loop import Loop

_MIN_EPS = 1e-4


class Crash(KeyboardInterrupt):
    """Stands for a kill: nothing is saved on the way out."""


def around(owner: Any, method: str, wrapper: Callable[..., Any]) -> AbstractContextManager[Any]:
    """While active, `wrapper(call, instance, *arguments)` runs in the method's place."""
    original = getattr(owner, method)

    def wrapped(instance: Any, *arguments: Any, **keywords: Any) -> Any:
        return wrapper(lambda: original(instance, *arguments, **keywords), instance, *arguments)

    return mock.patch.object(owner, method, wrapped)


@contextmanager
def comparable() -> Iterator[None]:
    """Removes what rightly differs when a batch is split another way.

    One thing is dropout. The other is rounding noise in a gradient that is truly zero, which Adam
    with a tiny eps scales up to a full-sized step.
    """

    def damp(call: Callable[[], None], updater: Updater) -> None:
        for _, group in updater._with_settings():
            if isinstance(group.get("eps"), float):
                group["eps"] = max(group["eps"], _MIN_EPS)
        call()

    with around(Updater, "step", damp), without_dropout():
        yield


@contextmanager
def evaluating_every_step() -> Iterator[None]:
    """The scores are thrown away, so early stopping and schedules see what they saw before."""
    training_data: dict[str, DataKey] = {}

    def run(call: Callable[[], Any], trainer: Trainer, context: StageContext) -> Any:
        training_data[context.id] = trainer.data
        return call()

    def step(call: Callable[[], None], loop: Loop, *_: Any) -> None:
        call()
        score(loop.evaluators or [Loss(training_data[loop.context.id])], loop.context)

    with around(Trainer, "run", run), around(Loop, "take_step", step):
        yield


@contextmanager
def crashing() -> Iterator[None]:
    """Crashes once before each stage, and after its saves at steps 0, 1, 3, 7, 15 and so on.

    Also after the first batch of anything that it generates.
    """
    seen: set[Any] = set()

    def crash_once(moment: Any) -> None:
        if moment not in seen:
            seen.add(moment)
            raise Crash

    def stage(call: Callable[[], None], _runner: Runner, planned: Any, *_: Any) -> None:
        crash_once(planned.id)
        call()

    def save(call: Callable[[], Any], checkpoints: Checkpoints, step: int, *_: Any) -> Any:
        saved = call()
        if step & (step + 1) == 0:
            crash_once((checkpoints.folder, step))
        return saved

    def batch(call: Callable[[], None], journal: Path, *_: Any) -> None:
        call()
        if journal.name.endswith(JOURNAL):
            crash_once(journal)

    with (
        around(Runner, "_run_stage", stage),
        around(Checkpoints, "save", save),
        around(storage, "append_to_journal", batch),
    ):
        yield


@contextmanager
def meta_default_device() -> Iterator[None]:
    """In steps, evaluation and decoding, a tensor made without a device lands on `meta`."""

    def on_meta(call: Callable[[], Any], *_: Any) -> Any:
        with torch.device("meta"):
            return call()

    def update(call: Callable[[], None], _: Updater, optimizer: Any, *__: Any) -> None:
        # torch's own optimizers keep their step counts on the host, on purpose.
        stock = type(optimizer).__module__.startswith(("torch.", Muon.__module__))
        with torch.device("cpu" if stock else "meta"):
            call()

    watched = [(Loop, "take_step"), (Loop, "evaluate"), (Evaluate, "run"), (Generation, "run")]
    with around(Updater, "_update", update), ExitStack() as stack:
        for owner, method in watched:
            stack.enter_context(around(owner, method, on_meta))
        yield
