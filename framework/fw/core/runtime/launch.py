"""Starting several ranks on this machine, through torchrun."""

import logging
import os
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

import psutil
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from fw.base.process import LAUNCHED, usable_cores
from fw.core.runtime.signals import stop_signals, watching_signals

_SECONDS_TO_END = 3


def launch(ranks: int, module: str, words: Sequence[str]) -> int:
    """Runs `python -m module words` on each rank, and returns one exit status for all of them."""
    defaults = {"OMP_NUM_THREADS": str(max(1, usable_cores() // ranks)), LAUNCHED: "1"}
    defaults["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] = "600"  # seconds to save in, after a signal
    if sys.platform == "linux":
        defaults["GLOO_SOCKET_IFNAME"] = "lo"  # the ranks have no need of the network
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    options.append(f"--signals-to-handle={','.join(each.name for each in stop_signals())}")
    handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
    # The rank that fails tells its own error; torchrun's account of it would only bury that.
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)
    added = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(added)
    try:
        with watching_signals(partial(_end_on_second_interrupt, psutil.Process().children())):
            torchrun.run(torchrun.parse_args([*options, "-m", "--", module, *words]))
    except SignalException as stop:
        return 128 + int(stop.sigval)
    except ChildFailedError as error:
        return exit_status({rank: failure.exitcode for rank, failure in error.failures.items()})
    finally:
        for name in added:
            os.environ.pop(name, None)
        for number, handler in handlers.items():
            if handler is not None and signal.getsignal(number) != handler:
                signal.signal(number, handler)
    return 0


def _end_on_second_interrupt(others: list[psutil.Process], numbers: Iterator[int]) -> None:
    """torchrun passes on only the first signal, and then waits for as long as a save may take."""
    next(numbers, None)
    if signal.SIGINT not in numbers:
        return
    ranks = [child for child in psutil.Process().children() if child not in others]
    for number in (signal.SIGINT, signal.SIGKILL):
        for rank in ranks:
            with suppress(psutil.NoSuchProcess):
                rank.send_signal(number)
        time.sleep(_SECONDS_TO_END)


def exit_status(codes: dict[int, int]) -> int:
    """One for all, from those of the ranks that failed."""
    # A rank's own verdict comes first: the signals that ended the others are then torchrun's.
    if 2 in codes.values():
        return 2
    for rank, code in codes.items():
        if code < 0 and code != -signal.SIGTERM:
            print(f"rank {rank} was ended by {signal.Signals(-code).name}.", file=sys.stderr)
            return 1
    return next((status for status in (1, 129, 130, 143) if status in codes.values()), 1)
