import os
import subprocess
import sys
from pathlib import Path

import pytest

import fw
from tests.support.helpers import ROOT
from tools import gpu_check


@pytest.mark.slow
def test_the_gpu_check_needs_no_download_and_no_wandb():
    Path("sitecustomize.py").write_text("import sys; sys.modules['wandb'] = None")
    path = os.pathsep.join(filter(None, [str(Path.cwd()), os.environ.get("PYTHONPATH")]))
    offline = {
        "HF_HUB_OFFLINE": "1",
        "HF_HOME": str(Path("hub").resolve()),
        "FW_DATA": "",
        "PYTHONPATH": path,
    }
    command = [sys.executable, "-m", "tools.gpu_check", "--device", "cpu", "--cases", "lora"]
    command += ["--precisions", "bf16", "fp16", "--experiments", "finetune", "meta"]
    process = subprocess.run(
        command, cwd=ROOT, env=os.environ | offline, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout + process.stderr
    assert "not run" not in process.stdout
    for expected in ("| finetune, fp16 | passed |", "| meta, bf16 | passed |", "mean loss"):
        assert expected in process.stdout


def test_the_gpu_check_tells_a_missing_extra_from_a_failure(monkeypatch):
    monkeypatch.setitem(sys.modules, "pretty_midi", None)
    with pytest.raises(fw.UserError) as caught:
        gpu_check.train(gpu_check.SMOKE["gan"], Path("runs"), "run")
    assert gpu_check.missing_package(caught.value) == "pretty_midi"
    assert gpu_check.missing_package(fw.UserError("another mistake")) is None


@pytest.mark.slow
def test_kills_change_nothing_in_a_smoke_experiment():
    command = [sys.executable, "-m", "tools.kills", "--kills", "6", gpu_check.SMOKE["finetune"]]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert "6 kills, no difference" in process.stdout, process.stdout + process.stderr
