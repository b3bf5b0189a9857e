"""Rows over the model's limit are cut only where the config asks for it."""

import json
from pathlib import Path

import attrs
import pytest

import fw
from fw.data.datasets import token_cache
from fw.experiment.data_loading import Datasets
from tests.data.datasets.chats import chat_model, said, write
from tests.support.helpers import LLAMA, experiment, tiny_model, train

LONG = {"name": "table", "path": "long.csv", "prompt": "{q}", "target": "{a}"}
SHORT = {"name": "table", "path": "train.csv", "prompt": "{question}", "target": "{answer}"}


@fw.register("dataset", "toy_yielding")
@attrs.frozen
class Yielding:
    size: int = 1
    own_limit: int | None = None

    def examples(self, model):
        for number in range(8):
            yield from model.text.encode([f"{number}="], ["x" * self.size], self.own_limit)


@pytest.fixture(autouse=True)
def long_rows():
    Path("long.csv").write_text(f"q,a\na,b\nc,{'d' * 70}\n{'e' * 70},f\n")


def encode(config, model=None, **options):
    datasets = Datasets({"train": fw.Lazy("dataset", config, "data.train")}, seed=0)
    return datasets.encode("train", model or tiny_model(), **options)


@pytest.mark.parametrize("in_memory", [1, 100])
def test_the_error_counts_the_rows_and_max_length_asks_for_the_cut(in_memory, monkeypatch):
    monkeypatch.setattr(token_cache, "IN_MEMORY", in_memory)
    for _ in range(2):  # the second time from the cache
        with pytest.raises(fw.UserError, match=r"train: 2 of 3 .*long.csv:3\. .*max_length: 64"):
            encode(LONG)
    assert list(map(len, encode(LONG | {"max_length": 64}))) == [3, 64, 64]


def test_each_part_asks_for_itself():
    assert len(encode({"name": "concat", "parts": [LONG | {"max_length": 9}, SHORT]})) == 25
    with pytest.raises(fw.UserError, match=r"train.parts.1: 2 of 3 .*long.csv:3"):
        encode({"name": "concat", "parts": [SHORT | {"max_length": 9}, LONG]})
    with pytest.raises(fw.UserError, match=r"2 of 25 .*long.csv:3.*to the part"):
        encode({"name": "concat", "parts": [SHORT, LONG]})


def test_no_conversation_is_left_out_unasked():
    model = chat_model(config=LLAMA | {"max_position_embeddings": 160})
    rows = [said("a", "b"), said("a", "b" * 200), said("a", "b", "c", "d" * 200)]
    config = {"name": "chat", "path": write(rows)}
    with pytest.raises(fw.UserError, match=r"2 of 3 .*chat.jsonl:2\. "):
        encode(config, model)
    asked = encode(config | {"max_length": 160}, model)
    assert len(asked) == 2 and encode(config, model, may_cut=True) == asked


def test_a_plugin_may_yield_its_examples_and_cut_them_to_a_limit_of_its_own():
    config = {"name": "toy_yielding"}
    assert len(encode(config)) == 8 and len(encode({"name": "concat", "parts": [config] * 2})) == 16
    assert len(encode(config | {"size": 70, "own_limit": 9})[0]) == 9
    with pytest.raises(fw.UserError, match=r"8 of 8 .* example 1\. .* an argument max_length"):
        encode(config | {"size": 70})


def test_a_file_to_score_is_not_cut_and_the_error_gives_the_config_that_is():
    run = train(experiment(max_steps=1))
    Path("long.csv").write_text(f"question,answer\na,{'b' * 70}\n")
    with pytest.raises(fw.UserError, match="1 of 1 examples") as error:
        fw.evaluate(run, "long.csv")
    offered = error.value.message.partition("--data ")[2].strip("'")
    assert fw.evaluate(run, json.loads(offered))["val/loss"] > 0


def test_held_out_rows_are_refused_before_the_first_step():
    config = experiment(report_every_n=1)
    config["data"]["val"] = LONG
    with pytest.raises(fw.UserError, match=r"data.val: 2 of 3"):
        train(config)
    assert not fw.Run("runs/run").metrics
