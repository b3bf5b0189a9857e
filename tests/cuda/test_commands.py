"""A pretrained model on the device: loading, resuming, and the commands that use a run."""

import io
import os
import subprocess

import pytest
import torch
from transformers.integrations import hub_kernels
from transformers.models.rwkv import modeling_rwkv

import fw
from fw.cli import main
from fw.core import Runtime
from fw.testing.conditions import around
from tests.support import toys  # noqa: F401 (registers its components)
from tests.support.helpers import (
    FW,
    assert_same_run,
    experiment,
    interrupt,
    model_config,
    train,
    write_config,
)
from tests.support.sizes import lora, save_llama
from tools.gpu_check import SMOKE

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_llama_from_a_folder_needs_no_network(precision, tmp_path):
    save_llama(layers=2, width=32)
    top = {"device": "cuda", "precision": precision, "model": lora()}
    file = write_config(
        experiment(top=top, max_steps=20, eval_at_start=True, optimizer={"lr": 0.01})
    )
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub")}
    command = [*FW, "train", "--config", file, "--logdir", "runs"]
    process = subprocess.run(command, env=offline, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    run = fw.Run("runs/exp")
    loss = run.results["train"]["val/loss"]
    assert loss < run.metrics[0]["val/loss"] - 0.05
    assert fw.evaluate(run)["val/loss"] == pytest.approx(loss, abs=1e-4)
    assert fw.evaluate(run, device="cpu", precision="fp32")["val/loss"] == pytest.approx(
        loss, abs=0.02
    )
    assert not main(["generate", "runs/exp", "--prompt", "say", "--decoder", "{max_new_tokens: 3}"])
    assert not main(["export", "runs/exp", "--out", "merged"])
    assert not main(["check", "--config", file])


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_deterministic_run_resumes_to_the_bit(precision):
    config = experiment(top={"device": "cuda", "precision": precision, "deterministic": True})
    interrupt(config, 4)
    assert_same_run(train(config), train(config, "unbroken"))
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize(
    ("smoke", "command"),
    [
        ("finetune", ["generate", "--prompt", "a"]),
        ("persona", ["chat", "--persona", "i sing."]),
        ("gan", ["compose", "--out", "piece.mid", "--tokens", "60"]),
    ],
    ids=["generate", "chat", "compose"],
)
def test_commands_follow_the_precision_of_the_run(smoke, command, monkeypatch):
    overrides = {"device": "cpu", "precision": "fp32"}
    run = fw.Experiment.load(SMOKE[smoke], overrides=overrides).train("runs")
    seen = set()

    def note(call, runtime):
        seen.add((runtime.device.type, runtime.precision))
        return call()

    for flags, expected in [([], "fp32"), (["--precision", "bf16", "--seed", "1"], "bf16")]:
        monkeypatch.setattr("sys.stdin", io.StringIO("hello\n/quit\n"))
        own = [word.replace("piece", expected) for word in command[1:]]
        with around(Runtime, "autocast", note):
            assert not main([command[0], str(run.path), *own, *flags])
        assert seen.pop() == ("cuda", expected)
        assert not seen


@pytest.mark.parametrize("precision", ["fp32", "tf32", "bf16"])
def test_the_kernels_that_torch_may_choose(precision):
    has_tf32 = Runtime.start("cuda", precision).precision == "tf32"
    assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert torch.backends.cudnn.allow_tf32 == has_tf32
    assert (torch.get_float32_matmul_precision() == "high") == has_tf32


@torch.no_grad()
def test_the_output_layer_is_in_fp32_for_scoring_and_decoding():
    runtime = Runtime.start("cuda", "bf16")
    model = fw.build("model", model_config(dropout=False)).to(runtime.device)
    # As in a trained GPT-2, all logits share a large offset, which bf16 would round coarsely.
    model.network.lm_head.weight[:, 0] = 1
    model.network.transformer.ln_f.weight[0] = 0
    model.network.transformer.ln_f.bias[0] = -100
    batch = fw.Batch(model.text.encode(["a"], [" longer target"]), runtime.device)

    def results():
        return model.target_log_probs(batch), model.begin([(1, 2)]).logits.log_softmax(-1)

    with runtime.autocast():
        rounded = results()
    torch.testing.assert_close(rounded, results(), atol=0.01, rtol=0)


def test_a_network_that_would_fetch_a_kernel_as_it_is_made_does_without(monkeypatch):
    fetched = []
    monkeypatch.setattr(hub_kernels, "get_kernel", lambda *call, **_: fetched.append(call))
    monkeypatch.setattr(modeling_rwkv, "is_ninja_available", lambda: True)
    monkeypatch.setattr(modeling_rwkv, "is_kernels_available", lambda: True)
    config = {"model_type": "rwkv", "hidden_size": 16, "num_hidden_layers": 2}
    fw.build("model", {"name": "causal_lm", "config": config})
    assert not fetched
