import ctypes
import os
import platform

import pytest

from fw.cli import main
from tests.support.helpers import experiment, train, write_config


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")
def test_only_a_command_tunes_the_allocator(monkeypatch):
    calls = []
    monkeypatch.setattr(ctypes.CDLL, "mallopt", lambda _, *call: calls.append(call), raising=False)
    for name in [name for name in os.environ if name.startswith(("MALLOC_", "GLIBC_"))]:
        monkeypatch.delenv(name)
    train(experiment(max_steps=1))
    assert not calls
    assert main(["eval", "runs/run", "--device", "cpu"]) == 0 and len(calls) == 2
    config = write_config(experiment(max_steps=1))
    assert main(["train", "--config", config, "--logdir", "runs"]) == 0 and len(calls) == 4
