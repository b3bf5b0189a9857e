import subprocess
from pathlib import Path

import pytest

import fw
from tests.models import encoders
from tests.support.helpers import FW, experiment, train, write_config

OWN_LOSS = """
import fw

@fw.register("evaluator", "loss")
class Mine:
    scores = ["val/loss"]

    def __call__(self, context):
        return {"val/loss": 42}
"""


@fw.register("evaluator", "toy_score_as_text")
class ScoreAsText:
    scores = ("val/half",)

    def __call__(self, context):
        return {"val/half": "0.5"}


def test_a_score_that_is_a_text_is_refused():
    with pytest.raises(fw.UserError, match=r"'0.5' as its score \"val/half\". Return a number"):
        train(experiment(evaluators=["toy_score_as_text"], max_steps=1))


def test_a_head_that_was_never_trained_is_not_scored():
    model = {"name": "classifier", "pretrained": encoders.pretrained()}
    config = encoders.experiment(model | {"labels": ["pet", "city", "food"]})
    config.pop("train", None)
    config["stages"] = [{"name": "evaluate", "evaluators": ["classification"]}]
    with pytest.raises(fw.UserError, match="never been trained"):
        train(config)


def test_a_users_evaluator_wins_as_the_default_too():
    Path("mine.py").write_text(OWN_LOSS)
    config = write_config(experiment(max_steps=1))
    command = [*FW, "train", "--config", config, "--logdir", "runs", "--plugin", "mine.py"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert fw.Run("runs/exp").results["train"]["val/loss"] == 42
