"""Held-out rows reach training only where the config names them for both."""

from pathlib import Path

import datasets
import pytest

import fw
from fw.data.datasets import token_cache
from tests.support.helpers import experiment, train, write_rows

TABLE = experiment()["data"]["train"]
HUB = TABLE | {"name": "hub", "path": "saved"}


def config(training, val=None, **more):
    data = {"train": training, "val": val, **more}
    return experiment(top={"data": data}, max_steps=1)


def check(*data, **more):
    return fw.Experiment(config(*data, **more)).check()


@pytest.fixture(autouse=True)
def folder():
    Path("parts").mkdir()
    write_rows(Path("parts/a.csv"), range(9))
    write_rows(Path("parts/b.csv"), range(20, 24))


def test_held_out_data_names_its_split_unless_skip_sets_it_apart():
    rows = [{"question": f"say {n}", "answer": str(n)} for n in range(9)]
    splits = {"train": rows[:6], "validation": rows[6:]}
    saved = {name: datasets.Dataset.from_list(each) for name, each in splits.items()}
    datasets.DatasetDict(saved).save_to_disk("saved")
    for training in (HUB, TABLE):
        with pytest.raises(fw.UserError, match=r"data.val: .*Give split.*: train, validation"):
            train(config(training, HUB))
    assert "data.val: 3 examples" in check(HUB, HUB | {"split": "validation"})
    assert "data.val: 6 examples" in check(HUB, HUB | {"split": "train"})
    assert "data.val: 2 examples" in check(HUB | {"skip": 2}, HUB | {"limit": 2})


@pytest.mark.parametrize("path", ["parts", "parts/*.csv"])
def test_a_folder_or_a_glob_may_not_take_in_the_other_s_file(path):
    many, one = TABLE | {"path": path}, TABLE | {"path": "parts/b.csv"}
    for data in [(many, one), (one, many), (many, one | {"prompt": "{question}?"})]:
        with pytest.raises(fw.UserError, match=r'path: "parts.*" takes in .*b.csv'):
            train(config(*data))
    with pytest.raises(fw.UserError, match=r"data.train and data.test share"):
        check({"name": "concat", "parts": [TABLE, many]}, test=one)
    assert check(many | {"skip": 3}, many | {"limit": 3})


def test_a_file_that_the_folder_does_not_give_may_be_held_out():
    write_rows(Path("parts/spare.txt"), [0, 50, 51])
    assert check(TABLE | {"path": "parts"}, TABLE | {"path": "parts/spare.txt"})


@pytest.mark.parametrize(
    "names", [("train", "test"), ("x_train-0", "x_dev-0"), ("train/a", "val/a")]
)
def test_a_folder_may_not_mix_files_that_are_named_as_splits(names):
    files = [Path("set", f"{name}.csv") for name in names]
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        write_rows(file, range(3))
    with pytest.raises(fw.UserError, match="held out by its name"):
        fw.build("dataset", TABLE | {"path": "set"})
    assert len(fw.build("dataset", TABLE | {"path": files}).source.first) == 6


@pytest.mark.parametrize("in_memory", [1, 100])
def test_one_file_for_both_trains_and_the_overlap_is_recorded(in_memory, monkeypatch, messages):
    monkeypatch.setattr(token_cache, "IN_MEMORY", in_memory)
    run = train(config({"name": "concat", "parts": [TABLE | {"skip": 2}]}, TABLE | {"limit": 5}))
    assert "data.val: 3 of 5 examples are also in data.train, first example 3" in messages.text
    assert run.info["data"]["val"]["overlap"] == {"train": 3}


@pytest.mark.parametrize("key", ["validation", "dev", "valid", "eval", "Val"])
def test_a_set_that_is_meant_as_val_must_be_read(key):
    with pytest.raises(fw.UserError, match=f"data.{key}: .*Name it val"):
        fw.Experiment(config(TABLE, **{key: TABLE}))
    fw.Experiment(config(TABLE, TABLE, **{key: TABLE}))
    fw.Experiment(config(TABLE, test=TABLE, spare=TABLE))
    fw.Experiment(config(TABLE, **{key: TABLE}) | {"train": {"max_steps": 1, "val_data": key}})
