from collections import Counter
from pathlib import Path

import pytest
import torch

import fw
import fw.testing
from fw.core.runs.weights import weights
from fw.optim import Updater
from fw.testing.conditions import around
from fw_gan.algorithm import Adversarial
from tests.support import toys  # noqa: F401 (registers the logger that interrupts)
from tests.support.helpers import ROOT, assert_same_run, experiment, interrupt, train

SMOKE = ROOT / "experiments/gan/smoke.jsonnet"
CNN = {"name": "cnn", "width": 4, "slices": 2, "kernels": [2], "filters": 3, "hidden": 3}
SAMPLING = {"length": 6, "prefix": 2, "spans": 2}


def smoke(overrides=(), **args):
    return fw.Experiment.load(SMOKE, args=args or None, overrides=overrides)


def on_text(steps=3, **options):
    algorithm = {"name": "adversarial", "discriminator": CNN, "sampling": SAMPLING}
    return experiment(max_steps=steps, batch_size=2, algorithm=algorithm | options)


def changes_by_update(start):
    """The name of each update, with the parameters of any network that it changed."""
    found, owner = [], []

    def step(call, algorithm, *_):
        owner[:] = [algorithm]
        return call()

    def update(call, updater):
        if not owner:
            return call()
        networks = {"model": owner[0].training.model, "judge": owner[0].discriminator}
        named = {f"{k}.{n}": p for k, own in networks.items() for n, p in own.named_parameters()}
        before = {name: parameter.clone() for name, parameter in named.items()}
        call()
        [name] = [name for name, each in owner[0].training.updaters.items() if each is updater]
        found.append((name, {n for n, p in named.items() if not torch.equal(p, before[n])}))
        assert all(each.grad is None for each in named.values())

    with around(Adversarial, "step", step), around(Updater, "step", update):
        start()
    return found


def test_updates_come_when_due_and_each_changes_only_its_own_network():
    config = on_text(
        20,
        discriminator_updates={"after": 5, "every_n": 5, "repeats": 3},
        generator_updates={"after": 5, "every_n": 2},
    )
    found = changes_by_update(lambda: train(config))
    assert Counter(name for name, _ in found) == {"train": 20, "discriminator": 6, "generator": 7}
    for name, changed in found:
        networks = {each.partition(".")[0] for each in changed}
        assert networks == {"judge" if name == "discriminator" else "model"}


@pytest.mark.parametrize(
    ("options", "parts"), [({}, set()), ({"frozen_layers": []}, {"encoder"})], ids=["all", "none"]
)
def test_a_pretrained_bert_keeps_its_embeddings_and_frozen_layers(options, parts):
    found = changes_by_update(
        lambda: smoke(algorithm_discriminator(options), evaluator=None).train("runs")
    )
    changed = {each for name, own in found if name == "discriminator" for each in own}
    assert {each.split(".")[1] for each in changed} == {"pooler", "head"} | parts
    assert not any("embeddings" in each for each in changed)


def algorithm_discriminator(options):
    return {f"stages.adversarial.algorithm.discriminator.{k}": v for k, v in options.items()}


def test_each_update_has_its_own_schedule_by_the_global_step():
    def rule(lr, warmup):
        schedule = {"name": "inverse_sqrt", "warmup_steps": warmup}
        return {"optimizer": {"name": "adam", "lr": lr}, "lr_scheduler": schedule, "every_n": 2}

    config = on_text(9, discriminator_updates=rule(0.01, 2), generator_updates=rule(0.02, 4))
    config["train"]["report_every_n"] = 1
    records = {record["step"] - 1: record for record in train(config).metrics}
    assert [records[n]["discriminator/lr"] for n in (2, 8)] == pytest.approx([0.01, 0.005])
    assert [records[n]["generator/lr"] for n in (2, 4)] == pytest.approx([0.01, 0.02])


@pytest.mark.parametrize("loss", ["standard", "JS", "KL", "hinge", "tv", "wgan", "rsgan-gp", "ppo"])
def test_every_loss_moves_a_language_model_without_the_likelihood(loss):
    ppo = {"ppo": {"classifier": CNN}} if loss == "ppo" else {}
    found = changes_by_update(lambda: train(on_text(1, loss=loss, likelihood_updates=None, **ppo)))
    assert [name for name, _ in found] == ["discriminator", *["classifier"] * len(ppo), "generator"]
    assert any(".h.0." in each for each in found[-1][1])


def test_adversarial_updates_alone_teach_the_generator_the_datas_tokens():
    adam = {"optimizer": {"name": "adam", "lr": 0.01}}
    config = on_text(
        60,
        likelihood_updates=None,
        discriminator=CNN | {"filters": 8, "hidden": 8, "dropout": 0},
        discriminator_updates=adam,
        generator_updates=adam,
        batch_size=16,
    )
    config["train"] |= {"eval_every_n": 60, "save_every_n": 60, "report_every_n": 60}
    model, tokens = train(config).load_model(), list(b"say 0123456789=")
    real = model.text.tokenize([bytes(tokens).decode()])[0]
    probabilities = model.begin(model.text.encode_prompts(["sa"])).logits.softmax(-1)
    assert probabilities[0, list(real)].sum() > 0.5 > 5 * len(real) / probabilities.shape[1]


@pytest.mark.parametrize("loss", ["wgan-gp", "ppo-gp"])
def test_a_resumed_run_on_text_equals_an_unbroken_one(loss):
    ppo = {"ppo": {"classifier": CNN, "refresh_every_n": 5}} if loss == "ppo-gp" else {}
    config = on_text(8, loss=loss, **ppo)
    interrupt(config, 4)
    assert_same_run(train(config), train(config, "unbroken"))


def test_the_test_split_is_scored_on_the_best_checkpoint():
    rates = {"stages.adversarial.optimizer.lr": 1.0, "stages.adversarial.eval_every_n": 1}
    rates["stages.adversarial.max_steps"] = 3
    run = smoke(rates, method="likelihood", masked_lm=None, evaluator=None).train("runs")
    losses = [r["val/loss"] for r in run.metrics if r["stage"] == "adversarial" and "val/loss" in r]
    assert run.results["after"]["val/loss"] == pytest.approx(min(losses))
    assert min(losses) < losses[-1] and "test/loss" in run.results["after"]
    best = run.load_model("adversarial", "best")
    torch.testing.assert_close(weights(run.load_model()), weights(best))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampling": {"length": 500}}, r"sampling\.length: the longest example"),
        ({"sampling": {"length": 7, "spans": 2}}, "equal parts"),
        ({"sampling": SAMPLING | {"prefix": 3}}, "shorter than a span"),
        ({"sampling": SAMPLING | {"memory": 3}}, "whole sample"),
        ({"discriminator": CNN | {"kernels": [4]}}, "shorter than a kernel"),
        ({"ppo": {}}, "only for the losses"),
        ({"loss": "mmd"}, "wgan"),
        ({"generator_updates": {"after": 1, "every_n": 3}}, "generator_updates: .*none is due"),
    ],
)
def test_mistakes_are_explained(options, message):
    with pytest.raises(fw.UserError, match=message):
        train(on_text(**options))


@pytest.mark.slow
def test_the_ppo_variant_resumes_exactly_and_splits_over_ranks():
    fw.testing.check(
        smoke(loss="ppo-gp", method="cnn"), ["resume", "micro_batches", "ranks", "device"]
    )


@pytest.mark.slow
def test_the_text_example_learns():
    results = fw.Experiment.load(ROOT / "experiments/gan/text.jsonnet").train("runs").results
    assert results["after"]["val/loss"] < 1 and results["after"]["val/bleu_4"] > 50


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"stages.adversarial.algorithm.sampling.length": 40}, "the longest example"),
        ({"stages.bert.model.vocabulary": 311}, r"evaluators\.2\.judge: it has 311 tokens"),
        ({"stages.after.evaluators.2.classifier_data": "val"}, "is scored on this data set"),
    ],
)
def test_a_mistake_in_a_stage_with_saved_models_shows_before_any_training(overrides, message):
    with pytest.raises(fw.UserError, match=message):
        smoke(overrides).check()
    with pytest.raises(fw.UserError, match=message):
        smoke(overrides).train("runs")
    assert not list(Path("runs").rglob("*.safetensors"))


def test_activation_checkpointing_changes_nothing():
    config = on_text()
    run = train(config | {"train": config["train"] | {"activation_checkpointing": True}})
    assert_same_run(run, train(config, "plain"))
