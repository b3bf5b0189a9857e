import os
import random
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

import fw
from fw.core import Interrupted
from fw.core.runs import checkpoints, storage
from fw.experiment.run_writing import locked
from tests.support import toys
from tests.support.helpers import (
    FW,
    TOYS,
    assert_same_run,
    experiment,
    interrupt,
    model_config,
    saved_steps,
    train,
    trainer,
    write_config,
    write_rows,
)

ADVERSARIAL = {
    "name": "toy_adversarial",
    "critic": {"optimizer": "lamb", "lr_scheduler": "cosine", "clip_grad": 1},
    "generator": {"optimizer": {"name": "adam", "lr": 1e-4}},
}


def growing(steps=6):
    stages = [
        trainer(id="first", max_steps=steps),
        {"id": "grow", "name": "toy_grow"},
        {"id": "idle", "name": "toy_idle"},
        trainer(id="second", max_steps=steps, trainable=["layers"], algorithm=ADVERSARIAL),
    ]
    return experiment(stages, top={"model": {"name": "toy_growing", "base": model_config()}})


@pytest.mark.parametrize(
    "optimizer", ["adamw", "adafactor", "lamb", {"name": "sgd", "momentum": 0.9}]
)
def test_a_resumed_run_equals_an_unbroken_one(optimizer):
    config = experiment(max_steps=10, optimizer=optimizer, lr_scheduler="cosine", best={})
    for step in (2, 4, 6, 10):  # before any checkpoint, mid-epoch, at an epoch's end, at the end
        interrupt(config, step)
    before = fw.Run("runs/run").metrics
    run = train(config)
    assert_same_run(run, train(config, "unbroken"))
    assert run.metrics[:4] == before[:4]
    elapsed = [record["elapsed"] for record in run.metrics]
    assert elapsed == sorted(elapsed)


@pytest.mark.parametrize("how", ["SIGINT", "SIGTERM"])
def test_a_signal_saves_at_once(how):
    config = experiment(save_every_n=None)
    stop = interrupt(config, 2, how)
    assert isinstance(stop, Interrupted) and stop.signal_number == getattr(signal, how)
    stopped = fw.Run("runs/run")
    assert (saved_steps(stopped), stopped.info["status"]) == ([2], "interrupted")
    assert_same_run(train(config), train(config, "unbroken"))


def test_a_failed_evaluation_loses_no_training():
    evaluators = [{"name": "toy_scripted", "values": [1]}]
    schedule = {"name": "plateau", "metric": "toy/score", "mode": "min", "patience": 0}
    config = experiment(evaluators=evaluators, eval_every_n=2, lr_scheduler=schedule)
    Path("fail-at-4").touch()
    with pytest.raises(toys.Crash):
        train(config)
    assert saved_steps(fw.Run("runs/run")) == [3, 4]
    Path("fail-at-4").unlink()
    assert_same_run(train(config), train(config, "unbroken"))


def test_a_two_optimizer_algorithm_and_a_growing_model_resume():
    unbroken = train(growing(), "unbroken")
    for stage, step in [("first", 4), ("second", 2), ("second", 4)]:
        interrupt(growing(), step, stage=stage)
    assert_same_run(train(growing()), unbroken)
    assert unbroken.results["grow"] == {"step": 0, "layers": 1}
    assert [len(unbroken.load_model(stage).layers) for stage in ("first", "second")] == [0, 1]
    assert {"critic/lr", "critic/grad_norm", "generator/lr", "train/score"} < unbroken.metrics[
        -1
    ].keys()
    grown, idle = (unbroken.checkpoint(id_).path / "model.safetensors" for id_ in ("grow", "idle"))
    assert grown.samefile(idle)


def test_a_kill_just_before_a_stage_is_marked_finished_does_not_repeat_its_growth():
    config = growing()
    partial = train(config | {"stages": config["stages"][:2]})
    partial.stage("grow").update(results=None)
    assert_same_run(train(config), train(config, "unbroken"))


def test_check_rehearses_stages_on_the_grown_model():
    config = growing()
    config["stages"].pop(2)
    assert "«" in fw.Experiment(config).check()
    config["stages"][-1]["trainable"] = ["layers.1"]
    with pytest.raises(fw.UserError, match=r"stages\.second\.trainable: the pattern"):
        fw.Experiment(config).check()


@pytest.mark.parametrize("file", ["model.safetensors", "state.safetensors", "checkpoint.json"])
def test_a_damaged_checkpoint_is_passed_over(file, messages):
    interrupt(experiment(), 8)
    damaged = fw.Run("runs/run").checkpoint().path / file
    damaged.write_bytes(damaged.read_bytes()[:-9] + b"\xff" * 9)
    assert_same_run(train(experiment()), train(experiment(), "unbroken"))
    assert "Passing over the damaged checkpoint" in messages.text
    assert "resuming from step 3" in messages.text
    assert list(Path("runs/run/stages/train/checkpoints").glob("damaged-step-00000006*"))


def test_a_stage_with_only_damaged_checkpoints_is_not_begun_again_unasked():
    interrupt(experiment(), 8)
    saved = fw.Run("runs/run").stage().checkpoints.all()
    for checkpoint in saved:
        (checkpoint.path / "state.safetensors").write_bytes(b"lost")
    with pytest.raises(fw.UserError, match=r"no whole checkpoint.*--redo train"):
        train(experiment())
    assert all(checkpoint.path.exists() for checkpoint in saved)
    assert train(experiment(), redo="train").results["train"]["step"] == 8


@pytest.mark.parametrize("moment", ["file_sha256", "read_model"])
def test_a_reader_takes_the_next_checkpoint_if_its_own_is_retired(moment, monkeypatch):
    run = train(experiment(keep_last=1))
    last, real = run.checkpoint().path, getattr(checkpoints, moment)
    older = last.rename(last.with_name("step-00000006"))

    def as_the_run_goes_on(path):
        if older.exists():
            older.rename(last)
        return real(path)

    monkeypatch.setattr(checkpoints, moment, as_the_run_goes_on)
    assert fw.evaluate(run)["step"] == 8


def test_a_finished_run_remakes_a_lost_last_checkpoint():
    shutil.rmtree(train(experiment()).checkpoint().path)
    assert_same_run(train(experiment()), train(experiment(), "unbroken"))


def test_a_failed_write_keeps_the_checkpoint_before(monkeypatch):
    sync = storage.sync

    def fill_disk(path):
        if "step-00000006" in str(path) and path.name == "state.safetensors":
            path.write_bytes(b"half")
            raise OSError("No space left on device")
        sync(path)

    with monkeypatch.context() as patch:
        patch.setattr(storage, "sync", fill_disk)
        with pytest.raises(OSError, match="Earlier checkpoints are intact"):
            train(experiment())
    assert [path.name for path in Path("runs/run/stages/train/checkpoints").iterdir()] == [
        "step-00000003"
    ]
    assert_same_run(train(experiment()), train(experiment(), "unbroken"))


def test_a_changed_config_is_refused_with_the_difference():
    run = train(experiment())
    config = experiment(top={"seed": 1}, optimizer={"lr": 0.5}, max_steps=4)
    config["data"]["train"]["limit"] = 9
    with pytest.raises(fw.UserError) as error:
        train(config)
    for line in (
        "train.max_steps: 8 -> 4",
        '"lr": 0.5',
        "seed.data: 0 -> 1",
        "data.train.limit",
        "--redo train",
    ):
        assert line in str(error.value)
    assert run.config == experiment() and run.info["status"] == "finished"


def test_harmless_changes_and_more_work_are_announced(messages):
    train(experiment(max_steps=4))
    longer = trainer(save_every_n=2, optimizer={"name": "adamw", "lr": 1e-3})
    train(experiment([longer]))
    assert "Extending stages.train.max_steps: 4 -> 8" in messages.text

    write_rows(Path("more.csv"), range(50, 60))
    config = experiment([longer, trainer(id="next", data="more")])
    config["data"]["more"] = config["data"]["train"] | {"path": "more.csv"}
    unbroken = train(config, "unbroken")
    Path("train.csv").unlink()  # a finished stage's data is not read again
    assert_same_run(train(config), unbroken)
    assert "Stages still to begin: next" in messages.text

    config["stages"][0]["max_steps"] = 9
    with pytest.raises(fw.UserError, match=r"(?s)max_steps: 8 -> 9.*--redo next"):
        train(config)
    write_rows(Path("train.csv"), range(22))
    train(config, redo="next")
    assert "train: resuming from step 8" in messages.text


def test_the_evaluation_interval_is_fixed_when_it_steers_training():
    interrupt(experiment(best={"patience": 2}), 6)
    with pytest.raises(fw.UserError, match="eval_every_n: 4 -> 2"):
        train(experiment(best={"patience": 2}, eval_every_n=2))


def test_changed_data_is_refused():
    interrupt(experiment(), 4)
    write_rows(Path("train.csv"), range(1, 23))
    with pytest.raises(fw.UserError, match=r"began:\n  data\.train \(other examples\)"):
        train(experiment())


def test_a_mistake_can_be_mended_while_nothing_is_saved():
    with pytest.raises(fw.UserError, match='Did you mean "attn"'):
        train(experiment(trainable=["atn"]))
    assert train(experiment(trainable=["attn"])).results["train"]["step"] == 8


def test_redo_sets_later_stages_aside_and_keeps_earlier_ones():
    def config(rate):
        return experiment(
            [trainer(id="a"), trainer(id="b", optimizer={"lr": rate}), trainer(id="c")]
        )

    old = train(config(0.1))
    old_results, first_records = old.results, old.metrics[:4]
    run = train(config(0.01), redo="b")
    assert_same_run(run, train(config(0.01), "unbroken"))
    assert run.metrics[:4] == first_records
    assert fw.Run(run.path / "replaced/attempt-1").results == {
        id_: old_results[id_] for id_ in "bc"
    }
    with pytest.raises(fw.UserError, match='there is no stage "d"'):
        train(config(0.01), redo="d")


def test_a_folder_that_is_in_use_or_foreign_is_refused():
    with locked(Path("runs/run")), pytest.raises(fw.UserError, match="another process"):
        train(experiment())
    Path("runs/run/notes.txt").touch()
    with pytest.raises(fw.UserError, match="holds other files"):
        train(experiment())


def test_sigterm_exits_with_128_plus_the_signal():
    config = write_config(experiment(top={"loggers": [{"name": "toy_signal", "step": 2}]}))
    command = [*FW, "train", "--config", config, "--logdir", "runs", "--plugin", TOYS]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 143 and "Traceback" not in process.stderr


@pytest.mark.slow
def test_sigkill_at_any_moment_changes_nothing():
    config = growing(steps=40)
    for stage in (config["stages"][0], config["stages"][-1]):
        stage.update(save_every_n=1, best={})  # so that most kills land inside a save
    command = [*FW, "train", "--config", write_config(config), "--logdir", "runs", "--plugin", TOYS]
    log, chance, kills = Path("runs/exp/log.txt"), random.Random(0), 0
    for attempt in range(5):
        size = log.stat().st_size if log.exists() else 0
        environment = os.environ | {"PYTHONHASHSEED": str(attempt)}
        with subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL) as process:
            while process.poll() is None and not (
                log.exists() and b"steps of" in log.read_bytes()[size:]
            ):
                time.sleep(0.005)
            time.sleep(chance.uniform(0, 0.6))
            process.kill()
        assert process.returncode in (0, -signal.SIGKILL)
        if fw.Run("runs/exp").info["status"] == "finished":
            break
        kills += 1
    assert kills
    assert_same_run(train(config, "exp"), train(config, "unbroken"))


def test_results_never_hold_the_scores_of_an_earlier_step():
    train(experiment())
    assert train(experiment(max_steps=10, evaluators=[])).results == {"train": {"step": 10}}


@pytest.mark.parametrize(
    ("changes", "redo"), [({"max_steps": 16}, None), ({"trainable": ["nope"]}, "train")]
)
def test_a_refused_extension_or_redo_leaves_the_run_as_it_was(changes, redo):
    def contents():
        return {path: path.read_bytes() for path in Path("runs").rglob("*.json*")}

    train(experiment())
    before = contents()
    write_rows(Path("train.csv"), range(23))
    with pytest.raises(fw.UserError):
        train(experiment(**changes), redo=redo)
    assert contents() == before


def test_a_finished_run_without_checkpoints_keeps_its_results_and_notices_changed_data():
    results = train(experiment()).results
    shutil.rmtree("runs/run/stages/train/checkpoints")
    assert train(experiment()).results == results
    with pytest.raises(fw.UserError, match="Restore it, or pass --redo train"):
        train(experiment([trainer(), trainer(id="next")]))
    write_rows(Path("train.csv"), range(23))
    with pytest.raises(fw.UserError, match=r"finished:\n  data\.train\nRestore"):
        train(experiment())


def test_a_mistake_in_a_later_stage_shows_before_any_training():
    with pytest.raises(fw.UserError, match=r"stages\.b\.trainable"):
        train(experiment([trainer(id="a"), trainer(id="b", trainable=["nope"])]))
    assert not Path("runs/run/stages").exists()


def test_a_whole_checkpoint_that_a_kill_left_aside_is_used(messages):
    interrupt(experiment(), 4)
    path = fw.Run("runs/run").checkpoint().path
    assert "has not finished" in messages.text
    path.rename(path.with_name(f".{path.name}.partial"))
    assert_same_run(train(experiment()), train(experiment(), "unbroken"))
    assert "resuming from step 3" in messages.text
