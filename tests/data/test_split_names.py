"""A folder is not read whole if the names of its files set one apart."""

from pathlib import Path

import pytest

import fw
from tests.support.helpers import model_config


def read(*names):
    Path("all").mkdir()
    for name in names:
        Path("all", f"{name}.csv").write_text("text\na\n")
    return fw.build("dataset", {"name": "table", "path": "all", "target": "{text}"})


@pytest.mark.parametrize("names", [("trainset", "devset"), ("data", "test"), ("part1", "heldout")])
def test_a_held_out_file_is_not_taken_in(names):
    with pytest.raises(fw.UserError, match=rf"takes in both .*{names[0]}.csv and .*{names[1]}"):
        read(*names)


@pytest.mark.parametrize("names", [("dev", "test"), ("news", "latest"), ("news", "drug_test")])
def test_other_names_are_read(names):
    assert len(read(*names).examples(fw.build("model", model_config()))) == 2
