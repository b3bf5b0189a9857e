"""What a trainer tells of a bad step, and of its time and memory."""

import json
import re

import pytest

import fw
from fw.cli import main
from tests.support import toys  # noqa: F401 (registers its components)
from tests.support.helpers import assert_same_run, experiment, interrupt, train, write_config


@fw.register("objective", "test_poisoned")
class Poisoned:
    """For one row, the gradient stops being finite between the two blocks."""

    def __init__(self, prompt: str):
        self.prompt = prompt

    def weight(self, example):
        return example.scored

    def __call__(self, model, batch):
        def poison(module, inputs, output):
            if output.requires_grad and any(self.prompt in e.prompt_text for e in batch.examples):
                output.register_hook(lambda gradient: gradient * float("inf"))

        with model.network.transformer.h[0].mlp.register_forward_hook(poison):
            return {"loss": -model.target_log_probs(batch).mean()}


def test_a_step_that_is_not_finite_names_its_examples_and_the_first_parameter(messages):
    objective = {"name": "test_poisoned", "prompt": "say 7 "}
    train(experiment(objective=objective, data_scheduler="sequential", max_steps=4))
    [told] = [each for each in messages.messages if each.startswith("The gradient of step")]
    assert "step 2 " in told and "loss, is network.transformer.h.0.mlp.c_proj.bias," in told
    assert re.findall(r"train\.csv:(\d+)", told) == ["8", "9", "10", "11", "12", "13"]


def test_the_error_after_many_such_steps_names_them_too():
    with pytest.raises(FloatingPointError, match=r"h\.0\.mlp\.c_proj\.bias.*train\.csv:"):
        train(experiment(objective={"name": "test_poisoned", "prompt": "say"}, max_steps=2))


def test_a_profile_has_a_trace_and_changes_no_result(capsys):
    words = ["train", "--config", write_config(experiment()), "--logdir", "runs", "--profile"]
    assert main(words) == 0
    told, run = capsys.readouterr().err, fw.Run("runs/exp")
    phases = re.search(r"\nphase .*?\n(.*?)\n\n", told, re.DOTALL)[1].splitlines()
    shares = {line.split("  ")[0]: float(line.split()[-1]) for line in phases}
    assert shares.keys() >= {"forward pass", "backward pass", "optimizer", "batching"}
    assert sum(shares.values()) == pytest.approx(100, abs=0.5) and "steps 3 to 5" in told
    trace = json.loads((run.stage().logged.path / "trace.json").read_text())
    assert {"backward pass", "aten::mm"} <= {event.get("name") for event in trace["traceEvents"]}
    assert_same_run(run, train(experiment()))


def test_speed_and_memory_are_recorded_once_for_each_report():
    interrupt(experiment(), 6)
    table = train(experiment()).to_pandas()
    assert table["step"].tolist() == [
        each["step"] for each in fw.Run("runs/run").stage().logged.usage()
    ]
    assert (table["usage/tokens_per_second"] > 0).all()
    assert table["usage/peak_memory_gib"].between(0.1, 100).all()
    assert table["train/loss"].tolist() == [r["train/loss"] for r in fw.Run("runs/run").metrics]
