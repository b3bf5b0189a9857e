import json
import signal
import subprocess
import time
from pathlib import Path

import pytest

import fw
from fw.base.paths import SearchPath
from fw.cli import main
from fw.experiment.plan import Plan
from fw.sweep import search, sharing
from fw.sweep.axes import Axis, trial_name
from fw.sweep.sweep import Sweep
from tests.support.helpers import (
    FW,
    ROOT,
    assert_same_run,
    experiment,
    train,
    trainer,
    write_config,
)

SWEEP = ["sweep", "--config", "exp.jsonnet", "--logdir", "runs"]


@pytest.mark.parametrize(
    ("words", "told"),
    [
        ([], "nothing to sweep"),
        (["--vary", "train.optimizer.lr="], "no value empty"),
        (["--vary", "train.optimizer.lr=[]"], "no value empty"),
        (["--vary", "train.optimizer.lr=1,,2"], "no value empty"),
        (["--vary", "train.optimizer.lr=1e-3,0.001"], "there twice"),
        (["--vary", "train.optimiser.lr=1,2"], 'Did you mean "optimizer"'),
        (["--vary", "train.optimizer.lr=1,fast"], "trial lr=fast: train.optimizer.lr: expected"),
        (["--vary", "args.method=a,b"], "the file takes none"),
        (["--vary", "data.train.path=train.csv,gone.csv"], "does not exist"),
        (["--vary", "data.spare=[null, {name: 'text', path: 'val.csv'}]"], "give the same run"),
        (["--vary", "seed=1,2", "--seeds", "3"], "varied twice"),
        (["--vary", "train.clip_grad=1..2"], "needs a search"),
        (
            ["--vary", "train.clip_grad=0..2:log", "--trials", "2", "--metric", "val/loss"],
            "above 0",
        ),
        (["--vary", "train.clip_grad=1..2", "--trials", "2"], "needs both"),
        (
            ["--vary", "train.clip_grad=1..2", "--trials", "2", "--metric", "val/bleu"],
            "rise or fall",
        ),
        (["--seeds", "1,2", "--device", "cpu,gpu"], "unknown device"),
        (["--seeds", "1,2", "--device", "cpu,"], "unknown device"),
        (["--vary", "model.config.n_layr=1,2"], "n_layr"),
        (
            ["--seeds", "1,2", *(f"--set={each}_seed=0" for each in ("init", "data", "model"))],
            "--seeds: its values all give the same run",
        ),
    ],
)
def test_a_mistake_shows_before_any_trial(words, told, capsys):
    write_config(experiment())
    assert main([*SWEEP, *words]) == 2 and told in capsys.readouterr().err
    assert not Path("runs").exists()


def test_names_are_safe_and_tell_values_apart():
    points = [{"a.x": v, "b.x": 1} for v in ("../up", ".._up", "y" * 300, "y" * 301, {"k": 1})]
    names = set(map(trial_name, points))
    assert len(names) == 5 and all("/" not in name and len(name) < 120 for name in names)


def test_a_search_closes_in_on_a_minimum_and_repeats_itself():
    axes, history = [Axis.parse("x=1e-4..1:log"), Axis.parse("kind=[{a: 1}, 'good']")], []
    for _ in range(30):
        [point] = search.propose(axes, history, 1)
        assert [point] == search.propose(axes, history, 1)
        history.append((point, abs(point["x"] - 0.01) ** 0.25 + (point["kind"] != "good")))
    early, late = (sum(cost for _, cost in part) for part in (history[:10], history[-10:]))
    assert late < early / 2


def test_a_search_tries_each_point_of_a_small_space_once():
    axes, history = [Axis.parse("x=1..4"), Axis.parse("y=a,b,c")], []
    while points := search.propose(axes, history, 1):
        history.append((points[0], points[0]["x"]))
    assert len(history) == len({(point["x"], point["y"]) for point, _ in history}) == 12


def test_a_stage_is_shared_only_if_it_read_the_same_data():
    def shared(config):
        return len(sharing.finished_elsewhere(Plan(config, SearchPath()), [Path("runs/run")]))

    config = experiment()
    unscored = config | {"data": {"train": config["data"]["train"]}}
    train(unscored)
    assert (shared(unscored), shared(config)) == (1, 0)
    Path("train.csv").write_text(Path("train.csv").read_text().replace("say", "tell"))
    assert shared(unscored) == 0


def test_a_trial_from_before_there_were_seeds_is_found():
    config = Path(write_config(experiment(max_steps=1)))
    fw.Experiment.load(config, name="lr=0.1").train("runs")
    sweep = Sweep(config=config, path=Path("runs"), axes=[], seeds=[0, 1])
    names = [trial.path.name for trial in sweep.trials({"train.optimizer.lr": 0.1})]
    assert names == ["lr=0.1", "lr=0.1,seed=1"]


@pytest.mark.slow
def test_a_grid_shares_stages_survives_a_failure_and_resumes(messages, capsys, monkeypatch):
    def config(rate, fault=""):
        algorithm = {"name": "toy_by_hand", "fault": fault, "at": [1]}
        return experiment(
            [trainer(id="a"), trainer(id="b", optimizer={"lr": rate}, algorithm=algorithm)]
        )

    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    code = json.dumps(config(0.1)).replace('"fault": ""', '"fault": args.fault')
    Path("exp.jsonnet").write_text(f"function(args={{}}) {code}")
    grid = [
        *SWEEP,
        "--plugin",
        "tests.support.toys",
        "--device",
        "cpu,cpu",
        "--vary",
        "stages.b.optimizer.lr=0.01",
    ]
    assert main([*grid, "--vary", "args.fault=raise,none,other"]) == 1
    assert "1 failed" in capsys.readouterr().out and "the real cause" in messages.text
    assert messages.text.count("a: 8 steps of") == 1 and messages.text.count("Taking over a") == 2
    assert_same_run(fw.Run("runs/exp/lr=0.01,fault=none"), train(config(0.01), "alone"))
    messages.clear()
    assert main([*grid, "--vary", "args.fault=none,other"]) == 0
    assert "0 to run, 2 already finished" in messages.text


@pytest.mark.slow
def test_an_interrupted_search_goes_on_and_names_its_best(capsys):
    write_config(experiment(max_steps=60, eval_every_n=None))
    words = [*SWEEP, "--vary", "train.optimizer.lr=1e-4..1e-2:log", "--metric", "val/loss"]
    with subprocess.Popen([*FW, *words, "--trials", "2"]) as process:
        while process.poll() is None and not list(Path("runs").glob("exp/*/stages/*/checkpoints")):
            time.sleep(0.01)
        process.terminate()
    assert process.returncode == 128 + signal.SIGTERM
    assert main([*words, "--trials", "2"]) == 0
    runs = [fw.Run(file.parent) for file in Path("runs/exp").glob("*/run.json")]
    best = min(runs, key=lambda run: run.results["train"]["val/loss"])
    assert len(runs) == 2 and f"Best: train.optimizer.{best.path.name}\n" in capsys.readouterr().out
    assert main([*words[:-1], "val/perplexity", "--trials", "2"]) == 0
    assert main([*words, "--vary", "train.clip_grad=1,2", "--trials", "3"]) == 2
