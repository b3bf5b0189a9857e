import gc
from pathlib import Path

import pytest
import torch

import fw
import fw.testing
from fw.testing.conditions import around
from fw.train.loop import Loop
from tests.support import toys  # noqa: F401 (registers the logger that interrupts)
from tests.support.helpers import (
    ROOT,
    assert_same_run,
    experiment,
    final_weights,
    interrupt,
    model_config,
    pretrained_config,
    train,
    trainer,
)


def meta(top=None, **settings):
    return experiment([trainer(id="train", name="meta_trainer", **settings)], top)


def test_it_learns_and_logs_both_losses_and_every_rate():
    learner = {"name": "maml", "inner_lr": 0.01, "learn_inner_lr": True}
    groups = [{"name": "words", "match": ["wte"], "lr": 0.02}]
    optimizer = {"name": "adamw", "lr": 0.01}
    run = train(meta(meta_learner=learner, param_groups=groups, optimizer=optimizer))
    first, *_, last = (record for record in run.metrics if "train/loss" in record)
    assert last["train/loss"] == pytest.approx(last["train/inner_loss"] + last["train/outer_loss"])
    assert last["train/outer_loss"] < 0.8 * first["train/outer_loss"]
    assert (last["train/lr"], last["train/lr/words"]) == (0.01, 0.02)
    assert last["train/lr/step_sizes"] == 0.01
    assert last["train/inner_lr"] > 0.0102 < last["train/inner_lr/words"]


@pytest.mark.parametrize("learner", [{"name": "maml", "learn_inner_lr": True}, "reptile"])
def test_a_crash_changes_no_bit(learner):
    config = meta(meta_learner=learner, episodes_per_step=2, lr_scheduler="linear")
    interrupt(config, 4)
    assert_same_run(train(config), train(config, "whole"))


@pytest.mark.parametrize("adapter", ["lora", "houlsby"])
def test_over_an_adapter_nothing_else_moves(adapter):
    model = pretrained_config("./base", adapter=adapter)
    after = final_weights(train(meta({"model": model})))
    before = fw.build("model", model).state_dict()
    moved = {name for name in after if not torch.equal(after[name], before[name])}
    assert moved and all(".adapters." in name for name in moved)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_has_the_same_gradient_norm(precision):
    def norm(precision):
        top = {"model": model_config(dropout=False), "precision": precision}
        learner = {"name": "maml", "inner_lr": 0.3}
        # The weights stay put while fp16 looks for its loss scale.
        still = {"optimizer": {"name": "sgd", "lr": 0}, "report_every_n": 1}
        run = train(meta(top, meta_learner=learner, **still), precision)
        return run.metrics[-1]["train/grad_norm"]

    assert norm(precision) == pytest.approx(norm("fp32"), rel=0.03)


def test_memory_stays_flat_over_200_episodes():
    held = []

    def count_tensors(call, *_):
        call()
        held.append(None)
        if len(held) % 10 == 0:
            tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor]
            held[-1] = (len(tensors), sum(each.grad_fn is not None for each in tensors))

    learner = {"name": "maml", "learn_inner_lr": True}
    rare = {"report_every_n": 5, "eval_every_n": None, "save_every_n": None}
    config = meta(max_steps=50, episodes_per_step=4, batch_size=2, meta_learner=learner, **rare)
    gc.collect()
    gc.disable()  # a graph must go when its episode ends, and not wait for a collection
    try:
        with around(Loop, "take_step", count_tensors):
            train(config)
    finally:
        gc.enable()
    first, *later = filter(None, held)
    assert later == [first] * 4


def test_a_tables_domain_template():
    Path("train.csv").write_text("question,answer,topic\na,b,x\nc,d,y\ne,f,x\n")
    config = meta(data_scheduler="domain", max_steps=1)
    config["data"]["train"]["domain"] = "{topic}"
    assert "train/outer_loss" in train(config).metrics[0]
    config["stages"][0]["data_scheduler"] = {"name": "domain", "outer_batches": 2}
    with pytest.raises(fw.UserError, match=r"data_scheduler.*3 different domains.* 2: x, y"):
        train(config, "few")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (meta(activation_checkpointing=True), "activation_checkpointing: recomputed blocks"),
        (meta(compile=True), "compile: compiled blocks have no second derivative"),
        (meta(data_scheduler="shuffle"), "data_scheduler.*needs episodes"),
        (experiment(data_scheduler="domain"), "data_scheduler.*'meta_trainer'"),
        (meta(meta_learner={"name": "maml", "inner_rl": 1}), "meta_learner.*inner_lr"),
    ],
)
def test_what_is_refused_before_anything_runs(config, message):
    with pytest.raises(fw.UserError, match=message):
        fw.Experiment(config)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"adapt": ["!bert"]}, r"stages.train.meta_learner.adapt.*bert"),
        ({"inner_lr": 1, "inner_optimizer": "adam"}, r"inner_lr: this is short for plain SGD"),
        ({"inner_lr": 0, "learn_inner_lr": True}, "cannot grow"),
    ],
)
def test_settings_that_make_no_sense(options, message):
    with pytest.raises(fw.UserError, match=message):
        train(meta(meta_learner={"name": "maml", **options}))


@pytest.mark.parametrize("method", ["supervised", "first_order", "second_order"])
@pytest.mark.parametrize("name", ["smoke", "cpu", "spider", "paper"])
def test_a_baseline_is_one_argument_away(name, method):
    file = ROOT / "experiments" / "meta" / f"{name}.jsonnet"
    stage = fw.Experiment.load(file, args={"method": method}).config["stages"][-2]
    assert ("meta_learner" in stage) == (method != "supervised")
    assert stage.get("meta_learner", {}).get("first_order", False) == (method == "first_order")


@pytest.mark.slow
def test_reptile_with_fewer_episodes_than_ranks_passes_every_check():
    fw.testing.check(fw.Experiment(meta(meta_learner={"name": "reptile", "inner_lr": 0.1})))
