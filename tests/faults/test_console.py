"""No fault of the console costs any work."""

import os
import pty
import re
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import pytest

import fw
from fw.core import Interrupted
from tests.support import toys  # noqa: F401 (registers its components)
from tests.support.helpers import FW, experiment, interrupt, saved_steps, train, write_config

BUFFERED = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
PLUGIN = """
import os, time
from pathlib import Path
import fw
from fw.train.objectives.likelihood import Likelihood

@fw.register("objective", "talking")
class Talking(Likelihood):
    def __call__(self, model, batch):
        Path("began").touch()
        print("a plugin's own line", flush=True)
        while Path("wait").exists() and os.environ.get("RANK", "1") == "1":
            time.sleep(0.01)
        return super().__call__(model, batch)
"""


def start(steps, *more, **options):
    Path("talking.py").write_text(PLUGIN)
    config = experiment(max_steps=steps, save_every_n=None, objective="talking", eval_every_n=None)
    command = [*FW, "train", "--config", write_config(config), "--logdir", "runs", *more]
    environment = BUFFERED | {"TERM": "xterm"}
    return subprocess.Popen([*command, "--plugin", "talking.py"], env=environment, **options)


def wait_for(condition, process):
    deadline = time.monotonic() + 200
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.02)


def finish(process):
    try:
        return process.wait(200)
    finally:
        process.kill()


@pytest.mark.slow
def test_sigterm_saves_while_nobody_reads_the_console():
    reader, writer = os.pipe()
    process = start(10**6, stdout=writer, stderr=writer)
    wait_for(Path("began").exists, process)
    filler = os.open(f"/proc/self/fd/{writer}", os.O_WRONLY | os.O_NONBLOCK)
    with suppress(BlockingIOError):
        while True:
            os.write(filler, b"x")
    time.sleep(1)
    process.terminate()
    assert finish(process) == 143 and saved_steps(fw.Run("runs/exp"))
    for descriptor in (reader, writer, filler):
        os.close(descriptor)


@pytest.mark.slow
@pytest.mark.parametrize("open_console", [pty.openpty, os.pipe])
def test_a_run_outlives_its_console(open_console):
    ours, theirs = open_console()
    Path("wait").touch()
    process = start(4, stdout=theirs, stderr=theirs, start_new_session=True)
    os.close(theirs)
    wait_for(Path("began").exists, process)
    os.close(ours)
    Path("wait").unlink()
    assert finish(process) == 0 and fw.Run("runs/exp").info["status"] == "finished"


def test_a_hang_up_saves_unless_it_is_ignored():
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        stop = interrupt(experiment(save_every_n=None), 2, "SIGHUP")
        assert isinstance(stop, Interrupted) and saved_steps(fw.Run("runs/run")) == [2]
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        logger = {"name": "toy_signal", "step": 4, "signal_name": "SIGHUP"}
        assert train(experiment(top={"loggers": [logger]})).info["status"] == "finished"
    finally:
        signal.signal(signal.SIGHUP, before)


@pytest.mark.slow
def test_the_first_ctrl_c_names_a_hung_rank_and_the_second_ends_it():
    Path("wait").touch()
    with Path("errors").open("w") as errors:
        process = start(4, "--nproc", "2", stdout=subprocess.DEVNULL, stderr=errors)
    wait_for(Path("began").exists, process)
    process.send_signal(signal.SIGINT)
    wait_for(lambda: "rank 1 has not stopped" in Path("errors").read_text(), process)
    process.send_signal(signal.SIGINT)
    assert finish(process) == 130
    told = Path("errors").read_text()
    assert re.search(r"rank 1 has not stopped yet: it is at \S*talking.py:", told)
