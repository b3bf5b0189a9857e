"""Tiny real models and experiments."""

import copy
import json
import sys
from pathlib import Path

import pytest
import torch
import transformers

import fw
from fw.core.runs.stored_models import build_model
from fw.core.runs.weights import weights

ROOT = Path(__file__).parents[2]
FW = [sys.executable, "-m", "fw"]
TOYS = str(ROOT / "tests" / "support" / "toys.py")

GPT2 = {"model_type": "gpt2", "n_layer": 2, "n_embd": 32, "n_head": 2, "n_positions": 64}
LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
}
T5 = {"model_type": "t5", "num_layers": 2, "d_model": 32, "d_ff": 48, "d_kv": 8, "num_heads": 2}
FAMILIES = {"gpt2": GPT2, "llama": LLAMA, "t5": T5}
NO_DROPOUT = {
    "gpt2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
    "llama": {},
    "t5": {"dropout_rate": 0},
}


def model_config(family="gpt2", dropout=True, **more):
    config = FAMILIES[family] | ({} if dropout else NO_DROPOUT[family])
    return {"name": "seq2seq_lm" if family == "t5" else "causal_lm", "config": config, **more}


def tiny_model(family="gpt2", dropout=False, seed=0, **more):
    torch.manual_seed(seed)
    return build_model(fw.Lazy("model", model_config(family, dropout, **more)))


def pretrained_config(folder, family="gpt2", seed=0, **more):
    """Saves a tiny model with transformers, and returns a config that loads it."""
    tiny_model(family, dropout=True, seed=seed).export(Path(folder))
    return {"name": model_config(family)["name"], "pretrained": str(folder), **more}


def batch_for(model):
    prompts, targets = ["a cat =", "b", "one more prompt ="], [" sat", " is a longer target", " é"]
    return fw.Batch(model.text.encode(prompts, targets))


def write_rows(path, numbers):
    lines = [f"say {n},{' '.join([str(n)] * (1 + n % 4))}\n" for n in numbers]
    path.write_text("question,answer\n" + "".join(lines))


def experiment(stages=None, top=None, **train):
    table = {"name": "table", "prompt": "{question} =", "target": " {answer}"}
    config = {
        "device": "cpu",
        "model": model_config(),
        "data": {"train": table | {"path": "train.csv"}, "val": table | {"path": "val.csv"}},
        **({"stages": stages} if stages else {"train": trainer(**train)}),
    }
    return copy.deepcopy(config | (top or {}))


def trainer(**changes):
    intervals = {"report_every_n": 2, "eval_every_n": 4, "save_every_n": 3}
    return {"max_steps": 8, "batch_size": 6, **intervals, **changes}


def train(config, name="run", redo=None):
    return fw.Experiment(config, name).train("runs", redo)


def write_config(config, name="exp.jsonnet"):
    Path(name).write_text(json.dumps(config))
    return name


def final_weights(run, **which):
    return {name: each.detach() for name, each in weights(run.load_model(**which)).items()}


def assert_same_run(run, expected):
    torch.testing.assert_close(final_weights(run), final_weights(expected), rtol=0, atol=0)
    assert run.results == expected.results
    assert untimed(run) == untimed(expected)


def untimed(run):
    return [{k: v for k, v in record.items() if k != "elapsed"} for record in run.metrics]


def gradients(model):
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def saved_steps(run, stage=None):
    return [checkpoint.step for checkpoint in run.stage(stage).checkpoints.all()]


def plain_loss(network, examples):
    """Token-level loss by transformers alone, one example at a time."""
    total = 0
    for each in examples:
        if network.config.is_encoder_decoder:
            ids, labels = each.prompt, each.target
        else:
            ids, labels = each.prompt + each.target, (-100,) * len(each.prompt) + each.target
        loss = network(input_ids=torch.tensor([ids]), labels=torch.tensor([labels])).loss
        total = total + loss * len(each.target)
    return total / sum(len(each.target) for each in examples)


def load_plain(folder, **options):
    config = transformers.AutoConfig.from_pretrained(folder)
    seq2seq = config.is_encoder_decoder
    auto = transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM
    return auto.from_pretrained(folder, **options)


def plain_logits(network, batch):
    """The logits of the scored tokens by transformers alone, one example at a time."""
    logits = []
    for each in batch.examples:
        prompt, target = torch.tensor([each.prompt]), torch.tensor([each.target])
        if network.config.is_encoder_decoder:
            logits.append(network(input_ids=prompt, labels=target).logits[0])
        else:
            ids = torch.cat([prompt, target], 1)
            logits.append(network(input_ids=ids).logits[0, len(each.prompt) - 1 : -1])
    return torch.cat(logits)


def randomize(model):
    """Moves adapters and added tokens away from where they start, so that they matter."""
    for parameter in [*model.adapters.parameters(), *model.added_tokens.parameters()]:
        torch.nn.init.normal_(parameter, std=0.2)
    return model


def interrupt(config, step, how="crash", stage="train", name="run"):
    logger = {"name": "toy_signal", "step": step, "stage": stage, "signal_name": how}
    with pytest.raises(KeyboardInterrupt) as stop:
        train(config | {"loggers": [logger]}, name)
    return stop.value
