"""`fw estimate` without a GPU. `tests/cuda` compares it with peaks on a device."""

import json
import subprocess
from pathlib import Path

import pytest

from fw.cli import main
from tests.support.helpers import FW, experiment, write_config
from tests.support.matrix import exhaustive, smoke_experiments
from tests.support.sizes import lora, save_llama, train_in_processes

LLAMA_7B = {"name": "causal_lm", "config": {"model_type": "llama", "vocab_size": 32000}}
PARAMETERS = 6_738_415_616


def estimate(capsys, config, *flags):
    assert not main(["estimate", "--config", write_config(config), *flags])
    return capsys.readouterr().out


@pytest.mark.parametrize(
    ("top", "gpus", "each"),
    [
        ({"model": LLAMA_7B | {"adapter": "lora", "dtype": "bf16"}}, 1, (2, 2.3)),
        ({"model": LLAMA_7B, "parallel": "fsdp"}, 8, (16 / 8, 16 / 8 + 0.7)),
    ],
    ids=["lora", "fsdp"],
)
def test_a_large_model_needs_the_bytes_of_the_closed_form(top, gpus, each, capsys):
    config = experiment(top=top, max_steps=1, batch_size=gpus, activation_checkpointing=True)
    sizes = json.loads(estimate(capsys, config, "--gpus", str(gpus), "--json"))
    assert each[0] < sizes["train"]["device_bytes"] / PARAMETERS < each[1]
    assert "lower_bound" not in sizes["train"] and not Path("runs").exists()


def test_it_says_what_to_change(capsys):
    assert "does not fit" not in estimate(capsys, experiment(), "--gpus", "1")
    told = estimate(capsys, experiment(), "--gpus", "1", "--memory", "0.0001")
    assert "train does not fit" in told and "stages.train.micro_batch_size=3" in told


@pytest.mark.slow
@smoke_experiments
def test_every_method_gets_an_estimate(file, capsys):
    assert not main(["estimate", "--config", str(file), "--gpus", "1", "--json"])
    assert max(each["device_bytes"] for each in json.loads(capsys.readouterr().out).values()) > 0


@pytest.mark.slow
@pytest.mark.parametrize("adapter", ["lora", exhaustive(None)])
def test_the_estimate_for_a_cpu_is_within_a_fifth(adapter, record_property):
    save_llama(layers=12, width=512)
    config = experiment(top={"model": lora(adapter=adapter)}, max_steps=2)
    command = [*FW, "estimate", "--config", write_config(config), "--json"]
    expected = json.loads(subprocess.check_output(command))["train"]["host_bytes"]
    ratio = expected / train_in_processes(config)["host"]
    record_property("figure", ratio)
    assert ratio == pytest.approx(1, abs=0.2)
