import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT


@pytest.mark.slow
def test_the_gpu_check_needs_no_download_and_no_wandb():
    Path("wandb.py").write_text("raise ImportError('wandb is not installed')")
    path = os.pathsep.join(filter(None, [str(Path.cwd()), os.environ.get("PYTHONPATH")]))
    offline = {
        "HF_HUB_OFFLINE": "1",
        "HF_HOME": str(Path("hub").resolve()),
        "FW_DATA": "",
        "PYTHONPATH": path,
    }
    command = [sys.executable, "-m", "tools.gpu_check", "--device", "cpu", "--cases", "lora"]
    process = subprocess.run(
        command, cwd=ROOT, env=os.environ | offline, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout + process.stderr
    for expected in ("| finetune, fp16 | passed |", "| meta, bf16 | passed |", "mean loss"):
        assert expected in process.stdout
