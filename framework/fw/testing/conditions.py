"""The unusual conditions that the checks run an experiment under."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch.nn import functional

from fw.core.checkpoints import Checkpoints
from fw.optim import Updater
from fw.train.loop import Loop
from fw.train.runner import Runner

# Each function that drops values out, with the position and the name of its probability.
_DROPOUTS: dict[Any, tuple[int, str]] = {
    functional.dropout: (1, "p"),
    functional.dropout1d: (1, "p"),
    functional.dropout2d: (1, "p"),
    torch.dropout: (1, "p"),
    functional.scaled_dot_product_attention: (4, "dropout_p"),
    functional.multi_head_attention_forward: (10, "dropout_p"),
}
_LEAST_EPS = 1e-4


class Crash(KeyboardInterrupt):
    """Stands for a kill: nothing is saved on the way out."""


def around(owner: type, method: str, wrapper: Callable[..., Any]) -> AbstractContextManager[Any]:
    """While active, `wrapper(call, instance, *arguments)` runs in the method's place."""
    original = getattr(owner, method)

    def wrapped(instance: Any, *arguments: Any, **keywords: Any) -> Any:
        return wrapper(lambda: original(instance, *arguments, **keywords), instance, *arguments)

    return mock.patch.object(owner, method, wrapped)


class _NoDropout(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = list(args), dict(kwargs or {})
        if func in _DROPOUTS:
            position, name = _DROPOUTS[func]
            if len(args) > position:
                args[position] = 0.0
            else:
                kwargs[name] = 0.0
        return func(*args, **kwargs)


@contextmanager
def comparable() -> Iterator[None]:
    """Removes what rightly differs when a batch is split another way.

    One thing is dropout. The other is rounding noise in a gradient that is truly zero, which Adam
    with a tiny eps scales up to a full-sized step.
    """

    def damp(call: Callable[[], None], updater: Updater) -> None:
        for group in updater.optimizer.param_groups:
            if isinstance(group.get("eps"), float):
                group["eps"] = max(group["eps"], _LEAST_EPS)
        call()

    with _NoDropout(), around(Updater, "step", damp):
        yield


@contextmanager
def crashing() -> Iterator[None]:
    """Crashes once before each stage, and after its saves at steps 0, 1, 3, 7, 15 and so on."""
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

    with around(Runner, "_run_stage", stage), around(Checkpoints, "save", save):
        yield


@contextmanager
def misplacing() -> Iterator[None]:
    """In steps and evaluations, a tensor made without naming a device lands on `meta`."""

    def on(device: str) -> Callable[..., Any]:
        def wrapper(call: Callable[[], Any], *_: Any) -> Any:
            with torch.device(device):
                return call()

        return wrapper

    with ExitStack() as stack:
        for owner, method in ((Loop, "take_step"), (Loop, "evaluate")):
            stack.enter_context(around(owner, method, on("meta")))
        # torch's optimizers keep their step counts on the host, on purpose.
        stack.enter_context(around(Updater, "_update", on("cpu")))
        yield
