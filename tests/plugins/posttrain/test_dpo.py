import json
import math
from pathlib import Path

import datasets
import pytest
import torch
import transformers
import trl

import fw
from tests.plugins.posttrain.oracles import (
    RATE,
    assert_same_steps,
    saved_model,
    trl_settings,
    with_fw,
)
from tests.support.helpers import experiment, load_plain, model_config, tiny_model, train

ROWS = [
    {"prompt": "two and two =", "chosen": " four", "rejected": " five or so"},
    {"prompt": "sky:", "chosen": " blue today", "rejected": " blue cheese"},
    {"prompt": "a longer question?", "chosen": " y", "rejected": " no"},
]


def pairs(rows=ROWS, **more):
    Path("pairs.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return {"name": "preferences", "path": "pairs.jsonl", **more}


def tokenizer(folder="base"):
    loaded = transformers.AutoTokenizer.from_pretrained(folder)
    loaded.pad_token = loaded.eos_token
    return loaded


@pytest.mark.parametrize(("loss", "beta"), [("sigmoid", 0.1), ("ipo", 2.0)])
def test_two_steps_are_those_of_trl(loss, beta):
    model, reference = saved_model(), saved_model("reference", seed=1)
    objective = {"name": "dpo", "loss": loss, "beta": beta, "reference": reference}
    run = with_fw(
        model, pairs(), objective=objective, batch_size=3, micro_batch_size=2, max_steps=2
    )
    settings = trl_settings(max_steps=2, per_device_train_batch_size=3, loss_type=loss, beta=beta)
    trainer = trl.DPOTrainer(
        load_plain("base"),
        load_plain("reference"),
        args=trl.DPOConfig(**settings),
        train_dataset=datasets.Dataset.from_list(ROWS),
        processing_class=tokenizer(),
    )
    trainer.train()
    assert_same_steps(run, trainer)
    ours, theirs = run.metrics[0], trainer.state.log_history[0]
    if loss == "sigmoid":
        assert ours["train/margin"] == pytest.approx(theirs["rewards/margins"], abs=1e-4)
        assert ours["train/accuracy"] == pytest.approx(100 * theirs["rewards/accuracies"])


@pytest.mark.filterwarnings("ignore:.*experimental")
def test_simpo_is_that_of_trl():
    from trl.experimental.cpo import CPOConfig, CPOTrainer

    model = saved_model()
    objective = {"name": "dpo", "loss": "simpo", "beta": 2, "gamma": 0.5}
    run = with_fw(model, pairs(), objective=objective, batch_size=3)
    settings = trl_settings(max_steps=1, per_device_train_batch_size=3, remove_unused_columns=False)
    trainer = CPOTrainer(
        load_plain("base"),
        CPOConfig(**settings, loss_type="simpo", cpo_alpha=0, beta=2, simpo_gamma=0.5),
        train_dataset=datasets.Dataset.from_list(ROWS),
        processing_class=tokenizer(),
    )
    trainer.train()
    assert_same_steps(run, trainer)


def test_a_reward_model_trains_as_in_trl_and_then_serves_as_a_reward():
    saved_model("lm")
    auto = transformers.AutoModelForSequenceClassification
    torch.manual_seed(0)
    auto.from_pretrained("lm", num_labels=1, pad_token_id=256).save_pretrained("base")
    tokenizer("lm").save_pretrained("base")
    model = {"name": "classifier", "pretrained": "./base", "regression": True}
    run = with_fw(model, pairs(), objective={"name": "pairwise", "centering": 0.1}, batch_size=3)
    settings = trl_settings(
        max_steps=1, per_device_train_batch_size=3, center_rewards_coefficient=0.1
    )
    trainer = trl.RewardTrainer(
        auto.from_pretrained("base"),
        trl.RewardConfig(**settings),
        train_dataset=datasets.Dataset.from_list(ROWS),
        processing_class=tokenizer(),
    )
    assert run.metrics[0]["train/loss"] == pytest.approx(trainer.train().training_loss, rel=1e-4)
    ours = dict(run.load_model().network.named_parameters())
    torch.testing.assert_close(
        ours, dict(trainer.model.named_parameters()), rtol=0, atol=1e-4 * RATE
    )

    reward = fw.build("reward", {"name": "model", "model": {"name": "saved", "run": str(run.path)}})
    expected = trainer.model(**tokenizer()("sky: blue", return_tensors="pt")).logits.item()
    assert reward([fw.Example([0], [], "sky:")], [" blue"]) == [pytest.approx(expected, abs=1e-3)]


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_with_an_adapter_the_reference_is_the_network_without_it(family):
    stage = {"objective": "dpo", "max_steps": 3, "batch_size": 3, "optimizer": {"lr": 0.02}}
    stage |= {
        "report_every_n": 1,
        "eval_at_start": True,
        "activation_checkpointing": True,
        "best": {},
    }
    data = {"train": pairs(), "val": pairs()}
    run = train({"model": model_config(family, adapter="lora"), "data": data, "train": stage})
    start, first, *_ = run.metrics
    assert first["train/loss"] == pytest.approx(math.log(2)), "dropout must be off"
    assert (start["val/accuracy"], start["val/margin"]) == (50, 0)
    model = run.load_model()
    batch = fw.Batch(fw.build("dataset", pairs()).examples(model))

    def gap():
        chosen, rejected = (
            model.target_log_probs(batch.variant(s)).sum() for s in ("chosen", "rejected")
        )
        return (chosen - rejected).item() / 3

    with model.adapters.using(None):
        without = gap()
    assert run.results["train"]["val/margin"] == pytest.approx(0.1 * (gap() - without), abs=1e-5)
    assert run.results["train"]["best/val/objective"] < math.log(2)


def test_a_weight_of_two_is_the_pair_given_twice():
    objective, model = fw.build("objective", {"name": "dpo", "loss": "simpo"}), tiny_model()
    weighted = pairs([ROWS[0] | {"w": 2}, ROWS[1] | {"w": 1}], weight="{w}")
    once = objective(model, fw.Batch(fw.build("dataset", weighted).examples(model)))
    twice = fw.build("dataset", pairs([ROWS[0], *ROWS[:2]])).examples(model)
    torch.testing.assert_close(once, objective(model, fw.Batch(twice)))


CLASSIFIER = model_config() | {"name": "classifier"}


@pytest.mark.parametrize(
    ("model", "objective", "message"),
    [
        (CLASSIFIER | {"regression": True}, "dpo", "For a classifier, use 'pairwise'"),
        (CLASSIFIER, "pairwise", "regression: true"),
        (model_config(), "pairwise", "one number for each answer"),
        (model_config(), {"name": "dpo", "gamma": 1}, "margin of loss: 'simpo'"),
    ],
)
def test_a_wrong_combination_is_refused(model, objective, message):
    with pytest.raises(fw.UserError, match=message):
        with_fw(model, pairs(), objective=objective)


def test_a_reward_model_has_its_own_held_out_set_between_fine_tuning_and_grpo():
    judge = {"id": "judge", "model": CLASSIFIER | {"regression": True}, "objective": "pairwise"}
    judge |= {"data": "pairs", "val_data": "pairs", "max_steps": 2, "best": {}}
    reward = {"name": "model", "model": {"name": "saved", "stage": "judge"}}
    grpo = {"name": "grpo", "reward": reward, "group_size": 2, "decoder": {"max_new_tokens": 2}}
    last = {"id": "grpo", "model": {"name": "saved", "stage": "sft"}, "algorithm": grpo}
    config = experiment(stages=[{"id": "sft", "max_steps": 1}, judge, last | {"max_steps": 1}])
    config["data"]["pairs"] = pairs()
    run = train(config)
    scores = run.results["judge"]
    assert scores["best/pairs/objective"] == scores["pairs/objective"]
    assert fw.evaluate(run, stage="judge")["pairs/margin"] == pytest.approx(scores["pairs/margin"])
    of_file = fw.evaluate(run, "pairs.jsonl", stage="judge")
    assert of_file["val/margin"] == pytest.approx(scores["pairs/margin"])
    assert "val/reward" in run.results["grpo"]
