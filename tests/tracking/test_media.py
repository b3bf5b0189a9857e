"""Text, tables and pictures, from an algorithm or an evaluator to wherever they are shown."""

import sys
from pathlib import Path

import matplotlib.figure
import pandas as pd
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fw
from fw.cli import main
from fw.core.runs.logged import Logged
from fw.tracking.score_tables import format_results
from fw.train.supervised import Supervised
from tests.support import toys  # noqa: F401 (registers its components)
from tests.support.helpers import experiment, interrupt, train
from tests.tracking.test_loggers import wandb_history


@fw.register("algorithm", "test_talkative")
class Talkative(Supervised):
    def step(self, step, data):
        values = super().step(step, data)
        return values | ({"note": f"<b>after {step + 1}", "map": torch.eye(4)} if step % 2 else {})


@fw.register("evaluator", "test_showing")
class Showing:
    scores = ("val/one",)

    def __call__(self, context):
        rows = [{"word": "cat", "count": context.step}, {"word": "dog", "count": None}]
        return {"val/one": 1, "val/words": rows, "val/verdict": "fine"}


def config(*loggers):
    top = {"loggers": list(loggers)}
    return experiment(top=top, algorithm="test_talkative", evaluators=["test_showing"])


def test_they_reach_the_run_the_loggers_and_the_report(messages, monkeypatch):
    for hook in ("exit", "excepthook"):  # wandb replaces them for the whole process
        monkeypatch.setattr(sys, hook, getattr(sys, hook))
    run = train(config("tensorboard", {"name": "wandb", "mode": "offline"}))
    assert "switched off" not in messages.text and run.results["train"] == {"step": 8, "val/one": 1}
    logged = {(each.name, each.step): each.value for each in run.stage().logged.media()}
    assert logged["train/note", 6] == "<b>after 6" and logged["val/words", 4][0]["count"] == 4
    with Image.open(run.stage().logged.path / logged["train/map", 2]) as picture:
        assert picture.getpixel((1, 1)) == 255 and picture.getpixel((0, 1)) == 0

    tags = EventAccumulator(str(run.path / "tensorboard/train")).Reload().Tags()
    assert tags["images"] == ["train/map"] and "usage/tokens_per_second" in tags["scalars"]
    texts = {name.removesuffix("/text_summary") for name in tags["tensors"]}
    assert texts == {"train/note", "val/words", "val/verdict"}
    [file] = run.path.glob("wandb/offline-run-*/*.wandb")
    sent = str(list(wandb_history(file)))
    assert all(kind in sent for kind in ("image-file", "table-file", "html-file"))

    assert main(["report", "runs", "--out", "report.html"]) == 0
    page = Path("report.html").read_text("utf-8")
    assert "&lt;b&gt;after 8" in page and "after 6" not in page and "<td>dog</td>" in page
    assert page.count("data:image/png") == 1 and "train/map at step 8" in page


def test_each_stands_once_after_a_resume():
    interrupt(config(), 6)
    resumed, unbroken = train(config()), train(config(), "unbroken")
    assert resumed.stage().logged.media() == unbroken.stage().logged.media()


def test_the_kinds_of_value():
    Image.new("RGB", (3, 2)).save("file.jpg")
    pictures = [matplotlib.figure.Figure(), Path("file.jpg"), torch.rand(3, 5, 6).numpy()]
    tables = [pd.DataFrame({"a": [1.5, None]}), ["one", "two"]]
    logged = Logged(Path("stage"))
    added = [logged.add_media(0, f"a/{n}", each) for n, each in enumerate(pictures + tables)]
    sizes = [Image.open(logged.path / each.value).size for each in added[:3]]
    assert sizes == [(640, 480), (3, 2), (6, 5)]
    assert added[3].value == [{"a": 1.5}, {"a": None}] and added[4].value[1] == {"text": "two"}
    for value, told in [(torch.ones(3), "shape"), ({1}, "is a set"), (torch.eye(2) * 9, "Scale")]:
        with pytest.raises(fw.UserError, match=f'cannot log "x".*{told}'):
            logged.add_media(0, "x", value)


def test_many_scores_make_a_table_that_has_them_all():
    scores = {f"{data}/{name}": 0.5 for data in ("val", "test") for name in "abcde"}
    lines = format_results({"step": 3} | scores).splitlines()
    assert [line.split() for line in lines[3:5]] == [list("abcde"), ["val", *["0.5"] * 5]]
    unshared = {f"gen/case/{number}/exact_match_{number}": number for number in range(40)}
    lines = format_results(unshared).splitlines()[1:]
    assert [line.split() for line in lines] == [[name, str(n)] for name, n in unshared.items()]
    assert format_results({"step": 3, "val/loss": 0.25}) == "  step 3  val/loss 0.25"
