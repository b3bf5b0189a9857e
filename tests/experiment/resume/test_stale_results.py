"""A run or a sweep returns no result of data, code or models that have changed since."""

import json
import shutil
from pathlib import Path

import pytest

import fw
from fw.cli import main
from tests.support import toys  # noqa: F401 (registers its components)
from tests.support.helpers import (
    experiment,
    interrupt,
    model_config,
    pretrained_config,
    train,
    trainer,
    write_config,
    write_rows,
)

OFFERS = r"--redo {}.*--accept-changes"
CELL = """
import fw

@fw.register("objective", "test_{name}")
class Scaled:
    def weight(self, example):
        return example.scored

    def __call__(self, model, batch):
        return {{"loss": {factor} * -model.target_log_probs(batch).mean()}}
"""


def define(name, factor):
    exec(CELL.format(name=name, factor=factor), {"__name__": f"cell_{name}"})


def accept(config):
    return fw.Experiment(config, "run").train("runs", accept_changes=True)


def test_a_finished_run_refuses_changed_data_until_it_is_accepted_or_redone():
    before = train(config := experiment(max_steps=1)).results
    write_rows(Path("val.csv"), range(200, 203))
    with pytest.raises(
        fw.UserError, match=rf"(?s)data\.val \(7 then, 3 now.*{OFFERS.format('train')}"
    ):
        train(config)
    assert accept(config).results == train(config).results == before
    assert train(config, redo="train").results != before


def test_a_file_that_is_saved_again_or_gone_is_no_change():
    before = train(config := experiment(max_steps=1)).results
    Path("val.csv").write_bytes(Path("val.csv").read_bytes().replace(b"\n", b"\r\n"))
    Path("train.csv").unlink()
    run = train(config)
    assert run.results == before and "accepted_changes" not in run.stage().record


def test_edited_code_is_refused_after_an_interruption():
    define("edited", 1)
    interrupt(config := experiment(objective="test_edited"), 4)
    define("edited", 2)
    with pytest.raises(fw.UserError, match=rf"(?s)objective test_edited.*{OFFERS.format('train')}"):
        train(config)
    assert len(accept(config).stage().record["code"]) == 2


def test_the_code_that_crashed_may_be_mended_but_no_other():
    define("first", 1)
    define("second", "(1 / 0)")
    stages = [
        trainer(id=name, objective=f"test_{name}", max_steps=1) for name in ("first", "second")
    ]
    with pytest.raises(ZeroDivisionError):
        train(config := experiment(stages))
    define("second", 1)
    define("first", 2)
    with pytest.raises(fw.UserError, match=OFFERS.format("first")):
        train(config)
    define("first", 1)
    assert list(train(config).results) == ["first", "second"]


def taught(folder):
    teacher = {"name": "causal_lm", "pretrained": folder}
    return experiment(objective={"name": "distill", "teacher": teacher}, max_steps=1)


def test_another_model_that_a_stage_names_may_move_but_not_change():
    pretrained_config("teacher", seed=1)
    before = train(taught("teacher")).results
    shutil.move("teacher", "moved")
    Path("moved/notes.txt").write_text("Something else beside it.")
    assert train(taught("moved")).results == before
    shutil.rmtree("moved")
    pretrained_config("teacher", seed=2)
    with pytest.raises(fw.UserError, match=r"teacher\.pretrained: teacher \(model\.safetensors"):
        train(taught("teacher"))


def test_a_model_of_another_run_may_not_change_under_a_stage():
    train(experiment(max_steps=1), "teacher")
    teacher = {"name": "saved", "run": "runs/teacher"}
    train(config := experiment(objective={"name": "distill", "teacher": teacher}, max_steps=1))
    train(experiment(max_steps=2), "teacher")
    with pytest.raises(fw.UserError, match=r"runs/teacher \(its weights"):
        train(config)


def test_nor_may_the_run_that_a_stage_started_from():
    train(experiment(max_steps=1), "parent")
    config = experiment(top={"model": {"name": "saved", "run": "runs/parent"}}, max_steps=1)
    assert train(config).results == train(config).results
    train(experiment(max_steps=2), "parent")
    with pytest.raises(fw.UserError, match=r"runs/parent \(its weights"):
        train(config)


def test_the_best_is_chosen_anew_once_other_held_out_data_is_accepted(capsys):
    def config(steps):
        return experiment(max_steps=steps, eval_every_n=2, best={}, optimizer={"lr": 0.01})

    before = train(config(6)).results["train"]["best/val/loss"]
    Path("val.csv").write_text("question,answer\nQ,ZXQJ#@\n")
    results = accept(config(10)).results["train"]
    assert results["best/step"] > 6 and results["best/val/loss"] > before
    assert not main(["runs", "runs"])
    assert "train:best/val/loss" in capsys.readouterr().out


def test_a_finished_run_refuses_a_changed_tokenizer():
    pretrained_config("words")
    train(config := experiment(top={"model": model_config(tokenizer="words")}, max_steps=1))
    file = Path("words/tokenizer.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"normalizer": {"type": "NFD"}}))
    with pytest.raises(fw.UserError, match=r"model\.tokenizer: words \(tokenizer\.json"):
        train(config)


def test_a_sweep_runs_no_new_trial_beside_one_of_other_data(capsys):
    config = write_config(experiment(max_steps=1))
    Path("runs/exp").mkdir(parents=True)
    Path("runs/exp/sweep.json").write_text('{"format_version": 2}')
    fw.Experiment.load(config, overrides={"seed": 0}, name="seed=0").train("runs/exp")
    words = ["sweep", "--config", config, "--logdir", "runs", "--seeds"]
    assert main([*words, "0"]) == 0
    write_rows(Path("val.csv"), range(200, 203))
    assert main([*words, "1,0"]) == 2
    assert "--accept-changes" in capsys.readouterr().err and not Path("runs/exp/seed=1").exists()


def test_a_run_follows_its_base_and_its_data_to_their_new_places():
    config = experiment(top={"model": pretrained_config("base", adapter="lora")})
    expected = train(config, "unbroken").results
    interrupt(config, 4)
    for old, new in [("base", "second"), ("second", "third")]:
        shutil.move(old, new)
        config["model"]["pretrained"] = new
        config["data"]["val"]["path"] = shutil.move(config["data"]["val"]["path"], f"{new}.csv")
        run = train(config)
        assert run.results == expected
    exported = fw.evaluate(fw.export(run, "out", format="fw"), config["data"]["val"])
    assert exported["val/loss"] == pytest.approx(expected["train"]["val/loss"])
