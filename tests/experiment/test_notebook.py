"""Data that is given as Python objects, and what a notebook shows."""

import json
import shutil
from pathlib import Path

import datasets
import nbclient
import nbformat
import numpy as np
import pandas as pd
import pytest

import fw
from fw.base.paths import scratch_folder
from fw.core.runs.plain_values import plain_rows
from fw.data import read_rows
from tests.support.helpers import GPT2, assert_same_run, experiment, train, write_config


def rows():
    return pd.read_csv("train.csv", dtype=str).to_dict("records")


def with_rows(table, **settings):
    config = experiment(**settings)
    config["data"]["train"]["path"] = table
    return config


@pytest.mark.parametrize("convert", [list, pd.DataFrame, datasets.Dataset.from_list])
def test_a_table_trains_as_its_file_does_and_the_run_keeps_it(convert):
    run = train(with_rows(convert(rows()), max_steps=2))
    assert_same_run(run, train(experiment(max_steps=2), "from-file"))
    shutil.rmtree(Path(scratch_folder().name) / "in-memory")  # as when the process ends
    shutil.move(run.path, "moved")
    assert fw.evaluate("moved", data="train") == fw.evaluate("runs/from-file", data="train")


def test_the_same_rows_resume_and_other_rows_are_refused():
    train(with_rows(rows(), max_steps=2))
    with pytest.raises(fw.UserError, match=r"data\.train"):
        train(with_rows(rows()[1:], max_steps=4))
    assert train(with_rows(pd.DataFrame(rows()), max_steps=4)).results["train"]["step"] == 4


def test_a_table_may_be_an_override_or_a_whole_data_set():
    features = {"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["no", "yes"])}
    table = datasets.Dataset.from_dict(
        {"text": ["a", "b"], "label": [1, 0]}, datasets.Features(features)
    )
    file = write_config(experiment(top={"model": {"name": "classifier", "config": GPT2}}))
    report = fw.Experiment.load(file, overrides={"data.train": table, "data.val": None}).check()
    assert "2 examples" in report and "«yes»" in report


@pytest.mark.parametrize(
    ("change", "told"),
    [
        ({"train": {"optimizer": {"lr": object()}}}, r"train\.optimizer\.lr: JSON cannot hold"),
        ({"train": {"evaluators": [len]}}, r"train\.evaluators\.0: .*fw\.register"),
        ({"train": {"clip_grad": float("nan")}}, r"train\.clip_grad: JSON cannot hold NaN"),
        ({"data": {"train": [{"prompt": "a"}, {"prompt": {1}}]}}, r"data\.train\.1\.prompt: "),
        ({"data": {"train": [{"question": "a", "target": "b"}]}}, "columns question, target"),
        ({"data": {"train": pd.DataFrame()}}, r"data\.train: it has no rows"),
        ({"data": {"train": datasets.DatasetDict(a=None)}}, "one of its splits: a"),
    ],
)
def test_what_cannot_be_stored_is_an_error_with_its_place(change, told):
    with pytest.raises(fw.UserError, match=told):
        fw.Experiment(experiment() | change)


def test_numpys_numbers_are_numbers():
    config = fw.Experiment(experiment(max_steps=np.int64(3), clip_grad=np.float32(2))).config
    assert json.dumps([config["train"][key] for key in ("max_steps", "clip_grad")]) == "[3, 2.0]"


def test_a_model_that_fails_to_load_leaves_no_run():
    Path("empty").mkdir()
    top = {"model": {"name": "causal_lm", "pretrained": "empty"}, "loggers": ["wandb"]}
    with pytest.raises(fw.UserError, match="empty"):
        train(with_rows(rows(), top=top))
    assert not list(Path("runs").iterdir())


@pytest.mark.slow
def test_a_notebook_shows_one_bar_that_fills():
    cell = nbformat.v4.new_code_cell(f"import fw\nfw.Experiment({experiment()}).train('runs')")
    nbclient.execute(nbformat.v4.new_notebook(cells=[cell]))
    [bar] = [each.data["text/html"] for each in cell.outputs if each.output_type == "display_data"]
    assert '<progress value="8" max="8">' in bar and "loss" in bar
    assert "train 2/8" not in str(cell.outputs)


def test_a_finished_run_takes_a_frame_and_refuses_numbers_among_sorted_classes():
    frame = pd.DataFrame({"text": ["a", "b", "c"], "label": ["pos", "neg", "pos"]})
    top = {"model": {"name": "classifier", "config": GPT2}, "data": {"train": frame}}
    run = train(experiment(top=top, max_steps=1))
    assert [row["text"] for row in fw.predict(run, frame)] == ["a", "b", "c"]
    assert fw.evaluate(run, frame)["val/loss"] == fw.evaluate(run, "train")["train/loss"]
    with pytest.raises(fw.UserError, match="has the label 0"):
        fw.evaluate(run, frame.assign(label=[0, 1, 0]))


def test_a_class_label_keeps_its_order():
    table = datasets.Dataset.from_dict({"text": ["a", "b"], "label": [1, 0]})
    table = table.cast_column("label", datasets.ClassLabel(names=["pos", "neg"]))
    top = {"model": {"name": "classifier", "config": GPT2}, "data": {"train": table}}
    assert list(train(experiment(top=top, max_steps=1)).load_model().labels) == ["pos", "neg"]


def test_rows_read_as_their_user_sees_them():
    def shout(columns):
        return {"text": [each.upper() for each in columns["text"]]}

    transformed = datasets.Dataset.from_dict({"text": ["quiet"]}).with_transform(shout)
    parts = [transformed, pd.DataFrame({"text": np.float32([0.1])})]
    report = fw.Experiment(
        experiment(top={"data": {"train": {"name": "concat", "parts": parts}}})
    ).check()
    assert "«QUIET" in report and "«0.1<" in report
    assert plain_rows(pd.DataFrame({"x": [2]}).describe(), "")[1] == {"index": "mean", "x": 2}


def test_redo_takes_a_stage():
    with pytest.raises(fw.UserError, match="redo: give the id of the first stage to do again: tr"):
        fw.Experiment(experiment()).train("runs", redo=True)


@pytest.mark.parametrize("convert", [list, pd.DataFrame, datasets.Dataset.from_list])
@pytest.mark.parametrize("is_override", [False, True])
def test_a_run_copies_only_the_columns_that_are_used(convert, is_override):
    table = convert([row | {"Topic": "sums", "patient": "Jane Roe"} for row in rows()])
    config = with_rows("train.csv" if is_override else table, max_steps=1)
    config["data"]["train"]["keep"] = ["topic"]
    if is_override:
        loaded = fw.Experiment.load(write_config(config), overrides={"data.train.path": table})
    run = loaded.train("runs") if is_override else train(config)
    [file] = (run.path / "in-memory").iterdir()
    assert [set(row.cells) for row in read_rows(file)] == [{"question", "answer", "Topic"}] * 22


def test_a_conversation_keeps_its_system_prompt_and_a_slip_finds_its_column():
    row = {"messages": [{"role": "user", "content": "a"}], "system": "b", "patient": "Jane Roe"}
    kept = fw.Experiment(experiment() | {"data": {"train": [row]}}).config["data"]["train"]["path"]
    assert set(json.loads(Path(scratch_folder().name, kept).read_text())) == {"messages", "system"}
    with pytest.raises(fw.UserError, match='Did you mean "questions"'):
        train(with_rows([{"questions": "a", "answer": "b"}]))
