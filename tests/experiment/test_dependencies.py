"""A run notices a change in anything that it depends on."""

import dataclasses
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import attrs
import huggingface_hub
import numpy as np
import pytest
import torch

import fw
from fw.cli import main
from fw.data import read_rows
from fw.data.datasets.fingerprints import Fingerprints
from fw.models.backbone.loading import byte_tokenizer
from tests.support import toys  # noqa: F401 (registers its components)
from tests.support.helpers import (
    FW,
    assert_same_run,
    experiment,
    interrupt,
    model_config,
    train,
    trainer,
    write_config,
)


@fw.register("dataset", "test_labelled")
@attrs.frozen
class Labelled:
    path: Path
    field: str

    def examples(self, model):
        rows = list(read_rows(self.path))
        encoded = model.text.encode([row["text"] for row in rows], ["x"] * len(rows))
        return [attrs.evolve(e, **self.more(row)) for e, row in zip(encoded, rows, strict=True)]

    def more(self, row):
        if self.field == "extra":
            return {"extra": {"label": row["label"], "origin": row.origin}}
        return {self.field: row["label"]}


def labelled(label, field="extra", path="labels.csv"):
    Path(path).write_text("text,label\n" + "".join(f"row {n},{label}\n" for n in range(9)))
    config = experiment()
    config["data"]["train"] = {"name": "test_labelled", "path": path, "field": field}
    return config


@pytest.mark.parametrize("field", ["extra", "task", "target_text"])
@pytest.mark.parametrize("wrap", [lambda c: c, lambda c: {"name": "concat", "parts": [c]}])
def test_changed_labels_are_refused_and_the_record_is_kept(field, wrap):
    config = labelled("a", field)
    config["data"]["train"] = wrap(config["data"]["train"])
    interrupt(config, 4)
    before = fw.Run("runs/run").stage().record["data"]
    labelled("b", field)
    with pytest.raises(fw.UserError, match="their tokens are, but not their texts, tasks or"):
        train(config)
    assert fw.Run("runs/run").stage().record["data"] == before
    labelled("a", field)
    assert_same_run(train(config), train(config, "unbroken"))


def test_data_that_has_moved_is_the_same_data(monkeypatch):
    interrupt(config := labelled("a"), 4)
    shutil.copytree(".", "elsewhere", ignore=shutil.ignore_patterns("elsewhere"))
    monkeypatch.chdir("elsewhere")
    assert train(config).results["train"]["step"] == 8


@dataclasses.dataclass
class Span:
    start: int


class Tree:
    def __init__(self, label):
        self.label, self.parent = label, self


def values():
    scalars = [None, 0, 1, 1.0, True, "1", b"1", [1], [[1]], {1}, {"a": 1}, {"a": 2}, {"b": 1}]
    arrays = [np.zeros(2000), np.eye(1, 2000, 1000)[0], np.zeros((2, 1000)), np.int8(1)]
    tensors = [torch.zeros(2), torch.ones(2), torch.ones(2).bfloat16(), torch.tensor(1.0)]
    objects = [Span(1), Span(2), Tree("a"), Tree("b"), re.compile("a"), re.compile("b"), len, max]
    return [*scalars, *arrays, *tensors, *objects, Path("a"), Path("b"), set("abcdef")]


def test_fingerprints_tell_any_two_values_apart_and_are_the_same_in_another_process():
    ours = list(map(Fingerprints(), values()))
    assert len(set(ours)) == len(ours) and ours == list(map(Fingerprints(), values()))
    assert Fingerprints()({"a": 1, "b": 2}) == Fingerprints()({"b": 2, "a": 1})
    code = f"from {__name__} import *; print(*map(Fingerprints(), values()), sep='\\n')"
    environment = os.environ | {"PYTHONHASHSEED": "7", "PYTHONPATH": str(Path(__file__).parents[2])}
    theirs = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert theirs.splitlines() == ours


PLUGIN = """
import fw
from fw.train.objectives.likelihood import Likelihood

@fw.register("objective", "test_scaled")
class Scaled(Likelihood):
    def __call__(self, model, batch):
        from scale import FACTOR

        return {"loss": FACTOR * super().__call__(model, batch)["loss"]}
"""


@pytest.mark.slow
def test_changed_plugin_code_is_named_kept_and_marked(capsys):
    def attempt(steps, *more):
        config = write_config(experiment(objective="test_scaled", max_steps=steps))
        command = [*FW, "train", "--config", config, "--logdir", "runs", "--plugin", "method.py"]
        return subprocess.run([*command, *more], capture_output=True, text=True).stderr

    def status():
        assert main(["report", "runs"]) == 0
        return capsys.readouterr().out

    Path("method.py").write_text(PLUGIN)
    Path("scale.py").write_text("FACTOR = 1")
    attempt(2)
    entry = fw.Run("runs/exp").info["components"]["objective test_scaled"]
    assert entry["file"] == str(Path("method.py").resolve()) and entry["distribution"] is None
    Path("scale.py").write_text("FACTOR = 30")
    refusal = attempt(2)
    assert 'changed since stage "train" of runs/exp finished' in refusal and "scale.py" in refusal
    assert "code changed" not in status()
    Path("method.py").write_text(PLUGIN + "# edited")
    command = [*FW, "eval", "runs/exp", "--plugin", "method.py"]
    assert "method.py has changed" in subprocess.run(command, capture_output=True, text=True).stderr
    Path("method.py").write_text(PLUGIN)
    assert "train: finished" in attempt(4, "--accept-changes")
    copies = {file.read_text() for file in Path("runs/exp/code").glob("*/*")}
    assert copies == {PLUGIN, "FACTOR = 1", "FACTOR = 30"} and "finished, code changed" in status()
    assert "changed" not in attempt(4, "--redo", "train") + status()


def test_a_notebook_s_changed_component_is_noticed(messages, capsys):
    def run_cell(factor):
        cell = PLUGIN.replace("from scale import FACTOR", f"FACTOR = {factor}")
        exec(cell.replace("test_scaled", "test_cell"), {"__name__": "notebook_cell"})

    config = experiment([trainer(id="a"), trainer(id="b", objective="test_cell")])
    run_cell(1)
    interrupt(config, 4, stage="b")
    run_cell(1)
    interrupt(config, 6, stage="b")
    assert "changed" not in messages.text
    run_cell(2)
    with pytest.raises(
        fw.UserError, match=r'stage "b" of runs/run began:\n  the objective test_cell'
    ):
        train(config)
    fw.Experiment(config, "run").train("runs", accept_changes=True)
    assert main(["report", "runs"]) == 0 and "code changed" in capsys.readouterr().out


def test_an_installed_plugin_is_recorded_with_its_distribution():
    Path("x.tsv").write_text("A cat .\tcat ( x )\tin_distribution\n")
    run = train(experiment(top={"data": {"train": {"name": "cogs", "path": "x.tsv"}}}, max_steps=1))
    entry = run.info["components"]["dataset cogs"]
    assert (entry["distribution"], entry["version"]) == (
        "fw-train",
        run.info["versions"]["fw-train"],
    )
    assert "fw_parsing.common" in run.stage().record["code"][0]["files"]


def save_tokenizer(folder, *more):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(list(more))
    tokenizer.save_pretrained(folder)


def test_a_separate_tokenizer_stays_at_its_revision(monkeypatch):
    def publish(commit, token):
        save_tokenizer(repository / "snapshots" / commit, token)
        (repository / ".no_exist" / commit).mkdir(parents=True)
        (repository / ".no_exist" / commit / "config.json").touch()  # it holds no model
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs/main").write_text(commit)

    repository = Path("hub/models--lab--words").resolve()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    publish("a" * 40, "say")
    run = train(experiment(top={"model": model_config(tokenizer="lab/words")}, max_steps=1))
    source = json.loads((run.checkpoint().path / "model.json").read_text())["source"]
    assert source["tokenizers"] == {"lab/words": ["a" * 40]}
    publish("b" * 40, "tell")
    assert "say" in run.load_model().text.tokenizer.get_vocab()


def test_a_run_keeps_its_local_tokenizer():
    save_tokenizer("words", "say")
    run = train(experiment(top={"model": model_config(tokenizer="words")}, max_steps=1))
    save_tokenizer("words", "tell")
    assert "say" in run.load_model().text.get_vocab()
    shutil.rmtree("words")
    assert "say" in run.load_model().text.get_vocab()
