"""A run that has failed says so."""

import sys
from pathlib import Path

import attrs
import pytest
import torch

import fw
from fw.cli import main
from fw.train.objectives.likelihood import Likelihood
from tests.support.helpers import experiment, trainer, write_config


@fw.register("stage", "test_odd")
@attrs.frozen
class Odd(fw.Stage):
    score: str = "0"
    weight: str = "0"

    def run(self, context):
        next(context.model.parameters()).data[0, 0] = float(self.weight)
        return {"score": torch.tensor(float(self.score))}


@fw.register("objective", "test_broken")
@attrs.frozen
class Broken(Likelihood):
    how: str = ""

    def __call__(self, model, batch):
        loss = super().__call__(model, batch)["loss"]
        if self.how == "exit":
            sys.exit(0)
        return {"loss": loss + torch.nan if self.how == "loss" else (loss - loss).sqrt()}


@fw.register("evaluator", "test_nan")
class NotANumber:
    scores = ("val/odd",)

    def __call__(self, context):
        return {"val/odd": float("nan")}


def broken(how):
    return trainer(max_steps=3, objective={"name": "test_broken", "how": how})


@pytest.mark.parametrize(
    ("stage", "told"),
    [
        ({"name": "test_odd", "score": "nan"}, "scores that are not finite: score"),
        ({"name": "test_odd", "score": "-inf"}, "scores that are not finite: score"),
        ({"name": "test_odd", "weight": "nan"}, "weights that are not finite"),
        ({"name": "test_odd", "weight": "inf"}, "weights that are not finite"),
        (trainer(max_steps=1, optimizer={"name": "sgd", "lr": 1e30}), "not finite"),
        (broken("loss"), "not finite: train/loss"),
        (broken("gradient"), "nothing was trained"),
        (broken("exit"), "called sys.exit(0)"),
    ],
)
def test_it_exits_1_and_does_so_again(stage, told, capsys):
    config = write_config(experiment([stage]))
    for _ in range(2):
        assert main(["train", "--config", config, "--logdir", "runs"]) == 1
        assert told in capsys.readouterr().err and fw.Run("runs/exp").info["status"] == "failed"


def test_a_score_that_is_not_finite_costs_no_other_result(capsys):
    config = experiment([trainer(id="a", evaluators=["loss", "test_nan"]), trainer(id="b")])
    assert main(["train", "--config", write_config(config), "--logdir", "runs"]) == 1
    results = fw.Run("runs/exp").results
    assert results["a"]["val/odd"] is None and results["b"]["val/loss"] < results["a"]["val/loss"]
    assert main(["eval", "runs/exp", "--stage", "a"]) == 1 and "val/loss" in capsys.readouterr().out


def test_a_weight_that_is_infinite_on_purpose_is_no_failure():
    @fw.register("model", "test_masked")
    def masked(base: fw.Model):
        base.register_buffer("mask", torch.tensor([0, -torch.inf]))
        return base

    config = experiment(max_steps=1)
    config["model"] = {"name": "test_masked", "base": config["model"]}
    assert fw.Experiment(config).train("runs").info["status"] == "finished"


def test_a_plugin_that_exits_as_it_loads_has_failed(capsys):
    Path("quits.py").write_text("import sys\nsys.exit(0)")
    assert main(["check", "--config", write_config(experiment()), "--plugin", "quits.py"]) == 2
    assert "quits.py:2" in capsys.readouterr().err
