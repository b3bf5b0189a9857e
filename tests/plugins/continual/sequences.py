"""Small continual experiments, through the shipped library."""

import itertools
import json
from pathlib import Path

import torch

import fw
from fw.config.jsonnet import evaluate_file
from tests.support.helpers import model_config

WORDS = ["ab", "ba", "ca", "bc", "cb", "ac"]
ANSWERS = {"up": str.upper, "back": lambda word: word[::-1], "twice": lambda word: word * 2}


def backbone(family="gpt2", dropout=False):
    """Wide weights, so that adapters alone can make a random frozen network sure of a token."""
    config = model_config(family, dropout)["config"] | {"initializer_range": 0.3}
    return {"config": config, "max_tasks": 12, "token_std": 0.3}


def task(name, **more):
    rows = "".join(f"{word},{ANSWERS[name](word)}\n" for word in WORDS)
    table = {"name": "table", "prompt": "{word}", "target": "{answer}"}
    for split in ("train", "test"):
        Path(f"{name}-{split}.csv").write_text(f"word,answer\n{rows}")
    splits = {split: table | {"path": f"{name}-{split}.csv"} for split in ("train", "test")}
    return {"name": name, **splits, **more}


def sequence(names=("up", "back"), **changes):
    options = {
        "model": backbone(dropout=True),
        "tasks": [task(name) for name in names],
        "adapter": {"name": "houlsby", "reduction": 2},
        "decision_epochs": 2,
        "epochs": 2,
        "replay_ratio": 1,
        "trainer": {"batch_size": 4, "optimizer": {"lr": 0.01}},
        "evaluator": {"decoder": {"max_new_tokens": 5}, "metrics": ["exact_match"]},
    }
    code = f"(import 'fw_continual/continual.libsonnet')({json.dumps(options | changes)})"
    Path("sequence.jsonnet").write_text(code)
    return evaluate_file(Path("sequence.jsonnet")) | {"device": "cpu"}


def fresh_model(family="gpt2", **more):
    torch.manual_seed(0)
    return fw.build("model", {"name": "continual_lm", **backbone(family), **more})


def examples_of(model, name, question=""):
    config = {"name": "task", "task": name, "data": task("up")["train"], "question": question}
    return fw.build("dataset", config).examples(model)


def run_stage(model, config, examples=()):
    context = fw.StageContext(
        id="stage", model=model, examples=lambda key: examples, folder=Path(), metrics=None
    )
    return fw.build("stage", config).run(context)


def begin(model, name, adapter="houlsby", **settings):
    config = {"name": "begin_task", "data": "train", "adapter": adapter, **settings}
    return run_stage(model, config, examples_of(model, name))


def learn(model, name, choices):
    """Adds a task whose path takes the given candidate in each layer."""
    begin(model, name)
    for layer, logits in model.choices.items():
        logits.data[choices[int(layer)]] = 9
    run_stage(model, "choose_path")


def logits_of(model, name):
    with torch.no_grad():
        return model(fw.Batch(examples_of(model, name)))


def accept_samples(monkeypatch, after=0):
    """A random network seldom writes a whole example, so its first tokens are made into one."""
    numbers = itertools.count()

    def judged(model, output):
        words = [token % 256 for token in output.tokens[:2]]
        tokens = (*words, model.text.token("[ANS]"), *words, model.text.end)
        rejected = "cut_off" if next(numbers) < after else None
        return {"task": output.prompt.task, "text": "", "rejected": rejected, "tokens": tokens}

    monkeypatch.setattr("fw_continual.replay.judged_sample", judged)
