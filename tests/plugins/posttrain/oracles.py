"""One tiny saved model, on which fw and TRL each take steps of plain SGD."""

import pytest
import torch

from tests.support.helpers import final_weights, load_plain, pretrained_config, train

RATE = 0.5


def saved_model(folder="base", seed=0):
    """With logits far from uniform, so that a wrong formula shows."""
    config = pretrained_config(folder, "llama", seed)
    network = load_plain(folder)
    network.get_output_embeddings().weight.data *= 10
    network.save_pretrained(folder)
    return config | {"pretrained": f"./{folder}"}


def with_fw(model, data, **settings):
    stage = {"max_steps": 1, "report_every_n": 1, "data_scheduler": "sequential"}
    stage |= {"optimizer": {"name": "sgd", "lr": RATE}, **settings}
    return train({"device": "cpu", "model": model, "data": {"train": data}, "train": stage})


def trl_settings(**more):
    return {
        "output_dir": "trl",
        "optim": "sgd",
        "learning_rate": RATE,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
    } | more


def assert_same_steps(run, trainer, start="base"):
    """Under SGD, the change of the weights is the gradient."""
    losses = [record["loss"] for record in trainer.state.log_history if "loss" in record]
    ours = [record["train/loss"] for record in run.metrics]
    assert sum(ours) / len(ours) == pytest.approx(sum(losses) / len(losses), rel=1e-3, abs=1e-4)
    before, after = dict(load_plain(start).named_parameters()), final_weights(run)
    changes = {name: each - before[name] for name, each in trainer.model.named_parameters()}
    largest = max(float(each.detach().abs().max()) for each in changes.values())
    assert largest > 1e-3
    for name, change in changes.items():
        torch.testing.assert_close(
            after[f"network.{name}"] - before[name], change, rtol=0, atol=1e-3 * largest
        )
