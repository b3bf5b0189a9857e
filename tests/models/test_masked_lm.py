from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import fw
import fw.testing
from tests.models.encoders import TEXTS, built, pretrained
from tests.support.helpers import gradients, train

AUTO = transformers.AutoModelForMaskedLM


def experiment(folder, **train):
    Path("a.txt").write_text(
        "".join(f"the cat {n} sat on {'a mat ' * (n % 4)}\n" for n in range(14))
    )
    text = {"name": "text", "path": "a.txt", "max_length": 16}
    return {
        "device": "cpu",
        "model": {"name": "masked_lm", "pretrained": folder, "adapter": "lora"},
        "data": {"train": text, "val": text | {"limit": 5}},
        "train": {"max_steps": 4, "batch_size": 5, "optimizer": {"lr": 1e-2}, **train},
    }


@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert", "modernbert", "albert"])
def test_loss_and_gradients_are_those_of_transformers(family):
    folder = pretrained(family, AUTO)
    model, plain = built("masked_lm", folder, mask_rate=0.4), AUTO.from_pretrained(folder).eval()
    random = np.random.default_rng(0)
    examples = [model.with_noise(each, random) for each in model.text.encode(TEXTS, [""] * 4)]
    loss = fw.build("objective", "likelihood")(model, fw.Batch(examples))["loss"]
    loss.backward()
    inputs = model.text.tokenizer(TEXTS, padding=True, return_tensors="pt")
    labels = torch.full_like(inputs["input_ids"], -100)
    for row, each in enumerate(examples):
        for at in each.positions:
            labels[row, at] = inputs["input_ids"][row, at]
            inputs["input_ids"][row, at] = each.prompt[at]
    expected = plain(**inputs, labels=labels).loss
    expected.backward()
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(gradients(model.network), gradients(plain), atol=2e-5, rtol=1e-3)


def test_it_masks_15_percent_of_the_target_and_never_a_mark():
    model, random, fates = (
        built("masked_lm", pretrained(auto=AUTO)),
        np.random.default_rng(0),
        Counter(),
    )
    [example] = model.text.encode(["a b"], [" cat" * 40])
    for _ in range(300):
        noised = model.with_noise(example, random)
        assert len(noised.positions) == 6 and 3 <= noised.positions[0] < noised.positions[-1] < 43
        names = {model.mask: "mask", example.target[0]: "kept"}
        fates.update(names.get(noised.prompt[at], "random") for at in noised.positions)
    shares = {fate: count / 1800 for fate, count in fates.items()}
    assert shares == pytest.approx({"mask": 0.8, "random": 0.1, "kept": 0.1}, abs=0.03)


@pytest.mark.parametrize(
    "settings",
    [
        {"data_scheduler": {"name": "mix", "others": [{"data": "val"}]}},
        {"name": "meta_trainer", "meta_learner": {"inner_lr": 0.1}},
    ],
    ids=["mix", "episodes"],
)
def test_masking_is_seeded_under_any_scheduler(settings):
    config = experiment(pretrained(auto=AUTO), **settings)
    fw.testing.check(fw.Experiment(config), only=["resume", "micro_batches"])


def test_it_learns_and_exports():
    run = train(experiment(pretrained(auto=AUTO), max_steps=20, eval_at_start=True))
    assert run.results["train"]["val/loss"] < run.metrics[0]["val/loss"] - 0.2
    assert fw.evaluate(run)["val/loss"] == pytest.approx(run.results["train"]["val/loss"])
    [best, *_] = transformers.pipeline("fill-mask", str(fw.export(run, "out")))("the [MASK] a")
    model = run.load_model()
    ids = model.text.tokenizer("the [MASK] a")["input_ids"]
    ours = model(fw.Batch([fw.Example(ids, positions=[2])])).softmax(-1).max().item()
    assert best["score"] == pytest.approx(ours, abs=1e-5)
    assert (fw.export(run, "adapter", format="peft") / "adapter_model.safetensors").exists()
