import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

import fw
from tests.support.helpers import ROOT, load_plain
from tools import gpu_check
from tools.bench.gpu.parts import Bench
from tools.bench.gpu.work import SHAPES, Work, save_model


@pytest.mark.slow
@pytest.mark.exhaustive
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
    command += ["--shape", "tiny"]
    command += ["--precisions", "bf16", "fp16", "--experiments", "finetune", "meta"]
    process = subprocess.run(
        command, cwd=ROOT, env=os.environ | offline, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout + process.stderr
    assert "not run" not in process.stdout
    for expected in ("| finetune, fp16 | passed |", "| meta, bf16 | passed |"):
        assert expected in process.stdout
    losses = list(map(float, re.findall(r"^\| lora .* loss ([\d.]+) \|$", process.stdout, re.M)))
    assert losses == pytest.approx([losses[0]] * 4, abs=2e-3)


def test_the_gpu_benchmarks_count_the_tokens_and_flops_that_torch_does():
    work = Work("full", SHAPES["tiny"], "cpu", "model")
    save_model(work.shape, "cpu", Path(work.model))
    network = load_plain(work.model, dtype="float32", attn_implementation="eager")
    tokenizer, tokens = transformers.AutoTokenizer.from_pretrained(work.model), 0
    with FlopCounterMode(display=False) as counter:
        for row in work.rows()[: work.batch_size]:
            prompt, target = tokenizer([row["prompt"], row["chosen"]])["input_ids"]
            tokens += len(prompt) + len(target) + 1  # end-of-text is predicted, and not read
            ids = torch.tensor([prompt + target])
            network(ids, logits_to_keep=len(target) + 1).logits.sum().backward()
    assert work.step_size()[0] == tokens
    # Plain attention also computes the half that is masked.
    assert 0.95 < work.step_size()[1] / counter.get_total_flops() <= 1


def test_a_gpu_benchmark_that_runs_out_of_time_is_ended():
    [line] = Bench("tiny", "cpu", "model", seconds=0).lines(["lora"])
    assert "FAILED: out of time" in line


def test_the_gpu_check_tells_a_missing_extra_from_a_failure(monkeypatch):
    monkeypatch.setitem(sys.modules, "pretty_midi", None)
    with pytest.raises(fw.UserError) as caught:
        gpu_check.train(gpu_check.SMOKE["gan"], Path("runs"), "run")
    assert gpu_check.missing_package(caught.value) == "pretty_midi"
    assert gpu_check.missing_package(fw.UserError("another mistake")) is None


@pytest.mark.slow
@pytest.mark.exhaustive
def test_kills_change_nothing_in_a_smoke_experiment():
    command = [sys.executable, "-m", "tools.kills", "--kills", "6", gpu_check.SMOKE["finetune"]]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert "6 kills, no difference" in process.stdout, process.stdout + process.stderr
