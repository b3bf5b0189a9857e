"""What a run gives, when its best checkpoint is not its last."""

from pathlib import Path

import pytest
import torch

import fw
from tests.support import objectives, toys  # noqa: F401 (registers its components)
from tests.support.helpers import (
    assert_same_run,
    experiment,
    final_weights,
    interrupt,
    train,
    trainer,
)

FIRST = trainer(
    id="first",
    eval_every_n=2,
    max_steps=6,
    evaluators=[{"name": "toy_scripted", "values": [2, 3, 1]}],
    best={"metric": "toy/score", "mode": "min"},
)
TEST = {"id": "test", "name": "evaluate", "evaluators": ["loss"]}


def same(first, second):
    return all(torch.equal(first[name], second[name]) for name in first)


def test_readers_and_later_stages_take_the_best_unless_the_last_is_asked_for():
    run = train(experiment([FIRST, TEST]))
    best, last = (final_weights(run, stage="first", checkpoint=step) for step in (2, 6))
    assert not same(best, last)
    for choice in ({}, {"stage": "first"}, {"stage": "test"}, {"checkpoint": "best"}):
        assert same(final_weights(run, **choice), best)
    assert same(final_weights(run, checkpoint="last"), last)
    exported = fw.load_model(fw.export(run, "out", format="fw"))
    assert same(best, exported.state_dict())

    asked = TEST | {"model": {"name": "saved", "stage": "first", "checkpoint": "last"}}
    assert same(final_weights(train(experiment([FIRST, asked]), "last"), stage="test"), last)


def test_a_resumed_stage_finds_the_best_again_as_its_reference():
    config = experiment([FIRST, trainer(id="second", objective="test_taught")])
    interrupt(config, 4, stage="second")
    assert_same_run(train(config), train(config, "unbroken"))


def test_no_other_checkpoint_stands_in_for_a_damaged_one():
    run = train(experiment())
    Path(run.checkpoint().path, "model.safetensors").write_bytes(b"")
    with pytest.raises(fw.UserError, match=r"is damaged.*--checkpoint STEP.*steps: 6"):
        fw.export(run, "out")
    assert fw.evaluate(run, checkpoint=6)["step"] == 6
