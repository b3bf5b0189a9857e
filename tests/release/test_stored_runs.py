"""Runs that earlier releases stored must keep working."""

import json
import shutil
from pathlib import Path

import pytest

import fw


def test_a_run_of_format_1_opens_whole_and_goes_on():
    stored = Path(__file__).with_name("format-1")
    shutil.copytree(stored, ".", dirs_exist_ok=True)
    run = fw.Run("run")
    results = run.results
    assert json.loads(Path("run/run.json").read_text("utf-8"))["format_version"] == 1
    assert list(results) == ["tokens", "train", "outputs"]
    assert [record["step"] for record in run.metrics] == [1, 2]
    assert fw.evaluate(run)["val/loss"] == pytest.approx(results["train"]["val/loss"], rel=1e-5)
    assert fw.load_model("export").state_dict().keys() == run.load_model().state_dict().keys()
    assert (
        len(fw.build("dataset", {"name": "generated", "run": "run", "stage": "outputs"}).rows) == 2
    )

    longer = fw.Experiment.load("run.jsonnet", overrides={"stages.train.max_steps": 4})
    # The loss of an unbroken run of four steps, which needs the optimizer's state to be right.
    expected = float(Path("loss-at-step-4.txt").read_text())
    assert longer.train(".", redo="outputs").results["train"]["val/loss"] == pytest.approx(
        expected, rel=1e-4
    )


def test_a_half_finished_run_with_format_1s_optional_parts_resumes():
    """It has a weight average, two optimizers, a table from memory, and a logged table."""
    shutil.copytree(Path(__file__).with_name("format-1-optional"), ".", dirs_exist_ok=True)
    stored = fw.Run("run")
    assert stored.info["status"] == "interrupted" and stored.stage().logged.media()[0].value
    assert stored.to_pandas()["usage/tokens_per_second"].notna().all()
    run = fw.Experiment(stored.config, "run").train(".")
    expected = float(Path("loss-at-step-4.txt").read_text())
    assert run.results["train"]["val/loss"] == pytest.approx(expected, rel=1e-4)
    assert [each.step for each in run.stage().logged.media()] == [2]
