import json
import os
import pty
import random
import struct
import subprocess
import threading
from pathlib import Path

import pytest

import fw
from tests.support import toys  # noqa: F401
from tests.support.helpers import FW, assert_same_run, experiment, train, write_config


@fw.register("logger", "test_faulty")
class Faulty:
    def __init__(self, run, when: str):
        self.when = when
        self.act("start")

    def act(self, now):
        random.random()
        if now == self.when:
            raise ConnectionError("the service is down")

    def log(self, record):
        self.act("log")

    def close(self, status):
        self.act("close")


@pytest.mark.parametrize("when", ["start", "log", "close"])
def test_a_failing_logger_never_ends_a_run(when, messages):
    run = train(experiment(top={"loggers": [{"name": "test_faulty", "when": when}]}))
    assert_same_run(run, train(experiment(), "plain"))
    assert messages.text.count("the service is down") == 1


def test_tensorboard_shows_each_step_once_after_a_resume():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    with pytest.raises(KeyboardInterrupt):
        crash = {"name": "toy_signal", "step": 6, "signal_name": "crash"}
        train(experiment(top={"loggers": ["tensorboard", crash]}))
    run = train(experiment(top={"loggers": ["tensorboard"]}))
    events = EventAccumulator(str(run.path / "tensorboard/train")).Reload().Scalars("train/loss")
    assert [event.step for event in events] == [2, 4, 6, 8]
    assert [e.value for e in events] == pytest.approx([r["train/loss"] for r in run.metrics])


def wandb_history(file):
    """Reads the log format of wandb's offline runs: blocks of 32 KiB, holding framed records."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pending = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (room := 32768 - at % 32768) < 7:
            at += room
            continue
        _, size, part = struct.unpack_from("<IHB", data, at)
        pending, at = pending + data[at + 7 : at + 7 + size], at + 7 + size
        if part in (1, 4):
            record, pending = Record.FromString(pending), b""
            if record.HasField("history"):
                yield {
                    i.key or "".join(i.nested_key): json.loads(i.value_json)
                    for i in record.history.item
                }


def test_wandb_without_a_login_logs_offline_and_resumes_under_one_id(tmp_path):
    environment = {k: v for k, v in os.environ.items() if k not in ("WANDB_MODE", "WANDB_API_KEY")}
    environment |= {"NETRC": str(tmp_path / "no-netrc"), "WANDB_BASE_URL": "http://127.0.0.1:9"}
    config = write_config(experiment(top={"loggers": [{"name": "wandb", "project": "demo"}]}))
    for steps in (4, 8):
        command = [
            *FW,
            "train",
            "--config",
            config,
            "--logdir",
            "runs",
            f"--set=train.max_steps={steps}",
        ]
        process = subprocess.run(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert process.returncode == 0 and "wandb has no login" in process.stderr
    files = sorted(Path("runs/exp/wandb").glob("offline-run-*/*.wandb"))
    assert len(files) == 2 and files[0].name == files[1].name
    logged = [
        (r["train/step"], r["train/train/loss"]) for file in files for r in wandb_history(file)
    ]
    assert logged == [(r["step"], r["train/loss"]) for r in fw.Run("runs/exp").metrics]


def test_progress_is_plain_lines_off_a_terminal(capsys):
    train(experiment())
    shown = capsys.readouterr().err
    assert "\x1b" not in shown and "\r" not in shown
    assert any(
        all(w in line for w in ("2/8", "loss", "tokens/s", "left")) for line in shown.splitlines()
    )


def test_progress_is_a_bar_on_a_terminal():
    command = [*FW, "train", "--config", write_config(experiment()), "--logdir", "runs"]
    ours, theirs = pty.openpty()
    shown = b""
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=environment) as process:
        os.close(theirs)
        with os.fdopen(ours, "rb", buffering=0) as terminal, pytest.raises(OSError):
            while chunk := terminal.read(4096):
                shown += chunk
    assert process.returncode == 0
    bars = [line for line in shown.decode().split("\r") if "━" in line]
    assert all(word in bars[-1] for word in ("8/8", "loss", "tokens/s", "left"))


@pytest.mark.slow
def test_wandb_with_a_login_and_no_network_logs_offline():
    environment = {k: v for k, v in os.environ.items() if k != "WANDB_MODE"}
    environment |= {"WANDB_API_KEY": "0" * 40, "WANDB_BASE_URL": "http://127.0.0.1:9"}
    config = write_config(experiment(top={"loggers": ["wandb"]}))
    command = [*FW, "train", "--config", config, "--logdir", "runs"]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
    assert process.returncode == 0 and "cannot be reached" in process.stderr
    [file] = Path("runs/exp/wandb").glob("offline-run-*/*.wandb")
    assert [record["train/step"] for record in wandb_history(file)] == [2, 4, 6, 8]


def test_wandb_obeys_its_project_and_gets_no_token_and_a_time_limit(monkeypatch):
    import wandb

    runs, init = [], wandb.init
    monkeypatch.setenv("WANDB_PROJECT", "my-lab")
    monkeypatch.setenv("LAB_TOKEN", "sesame-of-the-environment")
    monkeypatch.setattr(wandb, "init", lambda **options: runs.append(options) or init(**options))
    config = experiment(top={"loggers": ["wandb"]}, max_steps=1)
    config["data"]["train"]["defaults"] = {"answer": "sesame-of-the-environment"}
    train(config)
    [options] = runs
    assert options["project"] == "my-lab" and options["settings"].finish_timeout == 60
    assert "sesame" not in str(options["config"])


@pytest.mark.parametrize("method", ["log", "close"])
def test_a_logger_that_hangs_does_not_hold_a_run(method, monkeypatch, messages):
    class Dead:
        def __init__(self, run): ...

        def log(self, record): ...

        def close(self, status): ...

    setattr(Dead, method, lambda *_: threading.Event().wait())
    fw.register("logger", "test_dead")(Dead)
    monkeypatch.setattr("fw.tracking.loggers._SECONDS_FOR_A_CALL", 0.1)
    run = train(experiment(top={"loggers": ["test_dead"]}, max_steps=1))
    assert run.info["status"] == "finished" and "has not answered" in messages.text
