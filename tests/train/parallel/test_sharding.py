"""What FSDP2 allows inside an objective, and what it holds on the host."""

from pathlib import Path

import pytest
import torch

import fw
from tests.support.helpers import experiment, final_weights, model_config, train, trainer
from tests.support.sizes import lora, save_llama, train_in_processes

pytestmark = pytest.mark.slow

PLUGIN = """
import torch
import fw
from fw.train.objectives.likelihood import Likelihood

@fw.register("objective", "test_inside")
class Inside(Likelihood):
    def __call__(self, model, batch):
        # Each rank decodes for another number of steps.
        tokens = 1 + len(batch.targets) % 5
        decoder = fw.build("decoder", {"name": "greedy", "max_new_tokens": tokens})
        with torch.no_grad():
            decoder(model, [batch.examples[0].prompt], [0])
        logits = torch.cat([model.predict(rows) for rows in model.states(batch).split(7)])
        return {"loss": batch.token_losses(logits).mean()}
"""


def test_states_predict_and_decoding_work_inside_an_objective():
    Path("inside.py").write_text(PLUGIN)
    top = {"model": model_config(dropout=False), "parallel": "fsdp"}
    settings = {"max_steps": 3, "optimizer": {"name": "sgd", "lr": 0.1}}
    config = experiment(top=top, objective="test_inside", **settings)
    train_in_processes(config, ranks=2, flags=["--plugin", "inside.py"])
    expected = final_weights(train(experiment(top=top, **settings), "plain"))
    torch.testing.assert_close(final_weights(fw.Run("runs/run")), expected, rtol=0, atol=1e-5)


def test_no_rank_holds_the_whole_model_on_the_host(record_property):
    def peak(name, attempts, **size):
        parameters = save_llama(dtype=torch.float32, **size)
        stages = [{"id": "tokens", "name": "add_tokens", "tokens": ["<new>"]}]
        peaks = []
        for steps in range(1, attempts + 1):  # a second one resumes
            more = [trainer(max_steps=steps, batch_size=2)]
            config = experiment(stages + more, {"model": lora(), "parallel": "fsdp"})
            config["data"]["val"]["limit"] = 2
            peaks.append(train_in_processes(config, ranks=2, name=name)["host"])
        return 4 * parameters, max(peaks)

    _, empty = peak("tiny", 1, layers=1, width=32)
    size, full = peak("large", 2, layers=24, width=512)
    record_property("figure", (full - empty) / size)
    assert (full - empty) / size < 0.85
