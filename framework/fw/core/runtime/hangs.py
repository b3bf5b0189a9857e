"""Naming the rank that the others wait for, when a signal does not stop them."""

import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from fw.base import streams
from fw.core.runtime.signals import watching_signals

_SECONDS, _SECONDS_WHILE_WAITING = 5, 55
_TORCH = Path(torch.__file__).parent
_WAITING_PLACES = [_TORCH / "distributed", _TORCH / "nn" / "parallel", _TORCH / "autograd"]


@contextmanager
def naming_hung_rank(rank: int) -> Iterator[None]:
    ended = threading.Event()
    with watching_signals(lambda numbers: _watch(rank, numbers, ended)):
        try:
            yield
        finally:
            ended.set()


def _watch(rank: int, numbers: Iterator[int], ended: threading.Event) -> None:
    if next(numbers, None) is None or ended.wait(_SECONDS):
        return
    # A rank that waits for another speaks up only late, in case that one cannot.
    if _is_waiting() and ended.wait(_SECONDS_WHILE_WAITING):
        return
    frame = next(f for f in reversed(_main_stack()) if _TORCH not in Path(f.filename).parents)
    state = "is waiting for another rank" if _is_waiting() else "has not stopped yet"
    streams.write_if_ready(
        f"rank {rank} {state}: it is at {frame.filename}:{frame.lineno}, in {frame.name}. "
        "If it hangs, press Ctrl-C again to stop without saving.\n"
    )


def _main_stack() -> traceback.StackSummary:
    return traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])


def _is_waiting() -> bool:
    file = Path(_main_stack()[-1].filename)
    in_reduction = file.name == "gradients.py" and file.parent.name == "optim"
    return in_reduction or any(place in file.parents for place in _WAITING_PLACES)
