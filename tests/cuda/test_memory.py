"""Bytes on the device, for each parameter."""

import gc
import json
from pathlib import Path

import pytest
import torch

import fw
from fw.cli import main
from fw.core import Runtime
from fw.testing.conditions import around
from fw.train import Trainer
from fw_gan.sampling import Sampling
from tests.support.helpers import experiment, model_config, train, trainer, write_config
from tests.support.matrix import exhaustive
from tests.support.sizes import lora, save_llama, train_in_processes

pytestmark = pytest.mark.cuda
CUDA = {"device": "cuda", "precision": "bf16"}
WIDE = {
    "gpt2": {"n_embd": 256, "n_layer": 4, "n_positions": 256},
    "llama": {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4},
}


def start_counting():
    for _ in range(2):  # cuBLAS takes its workspace at the first product of each thread
        weight = torch.ones(8, 8, device="cuda", requires_grad=True)
        (weight @ weight).sum().backward()
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    return torch.cuda.memory_allocated()


def wide(family, **more):
    config = model_config(family, dropout=False, **more)
    config["config"] |= WIDE[family]
    return config


def count(model):
    return sum(each.numel() for each in model.parameters())


def report(record_property, figure):
    record_property("figure", round(figure, 2))
    return figure


def test_lora_holds_a_bf16_checkpoint_in_bf16(record_property):
    parameters, before = save_llama(), start_counting()
    train(experiment(top=CUDA | {"model": lora()}, max_steps=2, batch_size=1))
    peak = torch.cuda.max_memory_allocated() - before
    assert 2 < report(record_property, peak / parameters) <= 2.5


def test_a_finished_stage_leaves_only_the_weights(record_property):
    live = []

    def note(call, _trainer, context):
        live.append((torch.cuda.memory_allocated() - before) / count(context.model))
        return call()

    stages = [trainer(id=name, max_steps=1, batch_size=1) for name in "abc"]
    before = start_counting()
    gc.disable()
    try:
        with around(Trainer, "run", note):
            train(experiment(stages, CUDA | {"model": wide("llama")}))
    finally:
        gc.enable()
    assert 3.9 <= report(record_property, max(live[1:])) <= 4.5


@pytest.mark.parametrize("family", WIDE)
def test_soft_sampling_keeps_one_cast_of_each_weight(family, record_property):
    runtime, before = Runtime.start("cuda", "bf16"), start_counting()
    model = fw.build("model", wide(family)).to(runtime.device)
    [span] = Sampling(length=31, prefix=1)(model, [[1] * 31], [0], 1.0, runtime, True)
    assert span.fake.requires_grad
    peak = torch.cuda.max_memory_allocated() - before
    assert report(record_property, peak / count(model)) <= 10


@pytest.mark.parametrize("trains", [True, False])
@pytest.mark.parametrize("family", WIDE)
def test_decoding_casts_each_weight_once_at_most(family, trains, record_property):
    runtime = Runtime.start("cuda", "bf16")
    model = fw.build("model", wide(family)).to(runtime.device).requires_grad_(trains)
    decoder = fw.build("decoder", {"name": "greedy", "min_new_tokens": 20, "max_new_tokens": 20})
    profiler = torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True
    )
    with profiler, torch.no_grad(), runtime.autocast():
        decoder(model, [(1, 2)], [0])
    shapes = [each.input_shapes[0] for each in profiler.events() if each.name == "aten::_to_copy"]
    cast = sum(shape[0] * shape[1] for shape in shapes if len(shape) == 2 and min(shape) > 32)
    assert 0.9 < report(record_property, cast / count(model)) <= 1


def test_no_rank_holds_the_whole_model_under_fsdp(record_property):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    parameters = save_llama(layers=24, width=384)
    decoder = {"name": "greedy", "max_new_tokens": 2}
    stages = [
        {"id": "tokens", "name": "add_tokens", "tokens": ["<new>"]},
        trainer(max_steps=2, batch_size=2),
        {"id": "write", "name": "generate", "data": "val", "decoder": decoder, "batch_size": 2},
    ]
    config = experiment(stages, CUDA | {"model": lora(), "parallel": "fsdp"})
    # With room to spare, decoding would keep the blocks gathered.
    tight = f"from fw.train.parallel import sharding\nsharding.free_bytes = lambda _: {parameters}"
    Path("tight.py").write_text(tight)
    peak = (
        train_in_processes(config, 2, flags=["--plugin", "tight.py"])["device"] - start_counting()
    )
    assert 1 < report(record_property, peak / parameters) <= 1.8


def estimated(config, gpus, capsys):
    assert not main(["estimate", "--config", write_config(config), "--gpus", str(gpus), "--json"])
    [sizes] = json.loads(capsys.readouterr().out).values()
    assert "lower_bound" not in sizes
    return sizes["device_bytes"]


BIG_BATCH = {"batch_size": 22}
GENERATION = {"name": "generation", "metrics": ["bleu"]}
GENERATION["decoder"] = {
    "name": "sample",
    "num_samples": 8,
    "min_new_tokens": 40,
    "max_new_tokens": 40,
}
ESTIMATES = {
    "lora": ({"model": lora()}, BIG_BATCH),
    "recomputed": ({"model": lora()}, BIG_BATCH | {"activation_checkpointing": True}),
    "whole": ({"model": lora(adapter=None)}, BIG_BATCH | {"micro_batch_size": 8}),
    "tiny": ({"model": model_config("gpt2")}, BIG_BATCH),
    "t5": ({"model": model_config("t5")}, BIG_BATCH),
    "fp32": ({"model": wide("gpt2"), "precision": "fp32"}, BIG_BATCH),
    "maml": ({"model": wide("llama")}, {"name": "meta_trainer"}),
    "decoding": ({"model": lora()}, {"batch_size": 1, "evaluators": [GENERATION]}),
}


@pytest.mark.parametrize("case", ESTIMATES)
def test_the_estimate_is_within_a_fifth(case, capsys, record_property):
    save_llama(layers=4)
    top, settings = ESTIMATES[case]
    config = experiment(top=CUDA | top, max_steps=2, **settings)
    estimate, before = estimated(config, 1, capsys), start_counting()
    train(config)
    peak = torch.cuda.max_memory_allocated() - before
    assert report(record_property, estimate / peak) == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize(
    ("parallel", "adapter"), [exhaustive("ddp", None), exhaustive("fsdp", None), ("fsdp", "lora")]
)
def test_the_estimate_for_two_ranks_is_within_a_fifth(parallel, adapter, capsys, record_property):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    save_llama(layers=6, vocab_size=4000)
    top = CUDA | {"model": lora(adapter=adapter), "parallel": parallel}
    config = experiment(top=top, max_steps=2)
    peak = train_in_processes(config, ranks=2)["device"] - start_counting()
    ratio = estimated(config, 2, capsys) / peak
    assert report(record_property, ratio) == pytest.approx(1, abs=0.2)
