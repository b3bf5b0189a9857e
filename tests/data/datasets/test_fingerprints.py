"""Telling whether a data set still gives the examples that it gave."""

import sqlite3
from contextlib import closing
from pathlib import Path

import attrs

import fw
from fw.experiment.data_loading import Datasets
from tests.support.helpers import tiny_model


@fw.register("dataset", "toy_connected")
@attrs.frozen
class Connected:
    path: Path

    def examples(self, model):
        with closing(sqlite3.connect(":memory:")) as connection:
            return [fw.Example([1], [2], extra={"database": connection})]


def test_files_vouch_for_an_object_that_cannot_be_hashed():
    config = fw.Lazy("dataset", {"name": "toy_connected", "path": "train.csv"})
    datasets = Datasets({"train": config}, seed=0)
    datasets.encode("train", tiny_model())
    then = datasets.describe("train")
    assert datasets.difference("train", then) is None
    Path("train.csv").write_text("other")
    assert datasets.difference("train", then) == "their files have changed"
