"""What may change about a run's data when it goes on."""

import shutil
from pathlib import Path

import pytest

import fw
from fw.cli import main
from tests.support import toys  # noqa: F401 (registers its components)
from tests.support.helpers import (
    assert_same_run,
    experiment,
    interrupt,
    train,
    trainer,
    write_config,
    write_rows,
)


def reading(config, **changes):
    return config | {"data": config["data"] | {"train": config["data"]["train"] | changes}}


def test_a_path_and_arguments_may_change_if_the_examples_stay_the_same(messages):
    config = experiment([trainer(id="a"), trainer(id="b")])
    expected = train(config, "unbroken")
    interrupt(config, 4, stage="b")
    shutil.move("train.csv", "moved.csv")
    run = train(reading(config, path="moved.csv", encoding="cp1252"))
    assert_same_run(run, expected)
    assert '"train.csv" -> "moved.csv", which gives the same examples' in messages.text
    assert all("accepted_changes" not in stage.record for stage in run.stages())
    assert run.stages()[0].record["data"]["train"]["config"]["path"] == "moved.csv"


def test_an_argument_that_changes_the_examples_is_refused_and_nothing_is_written():
    interrupt(config := experiment(), 4)
    before = Path("runs/run/stages/train/stage.json").read_text()
    with pytest.raises(fw.UserError, match=r"data\.train\.limit: \(not set\) -> 20"):
        train(reading(config, limit=20))
    assert Path("runs/run/stages/train/stage.json").read_text() == before


@pytest.mark.parametrize("how", ["file", "argument"])
def test_accepted_changes_are_recorded_and_need_accepting_only_once(how):
    interrupt(config := experiment(), 4)
    if how == "file":
        write_rows(Path("train.csv"), range(20))
    else:
        config = reading(config, limit=20)
    words = ["train", "--config", write_config(config, "run.jsonnet"), "--logdir", "runs"]
    assert main(words) == 2
    assert main([*words, "--accept-changes"]) == 0
    assert main([*words, "--set", "train.max_steps=10"]) == 0
    record = fw.Run("runs/run").stage().record
    assert record["accepted_changes"] == [{"step": 3, "change": "data.train (22 then, 20 now)"}]
    assert record["data"]["train"]["examples"] == 20 and record["step"] == 10
