import json
import shutil
from pathlib import Path

import pytest

import fw
from fw.cli import main
from tests.support import toys  # noqa: F401
from tests.support.helpers import experiment, load_plain, model_config, write_config, write_rows


@pytest.fixture
def cli(capsys):
    def call(*words):
        status = main(list(words))
        captured = capsys.readouterr()
        return status, captured.out if status == 0 else captured.err

    return call


def test_train_eval_and_export(cli, monkeypatch):
    config = write_config(experiment(best={}))
    assert (
        cli("train", "--config", config, "--logdir", "runs", "--name", "mine", "--device", "cpu")[0]
        == 0
    )
    Path("elsewhere").mkdir()
    run = shutil.move("runs/mine", Path("elsewhere/moved").resolve())
    monkeypatch.chdir("elsewhere")
    write_rows(Path("val.csv"), range(3))  # not the run's own, though it is nearer
    results = fw.Run(run).results["train"]

    scores = json.loads(cli("eval", "moved", "--json")[1])
    assert (scores["step"], scores["val/loss"]) == (8, results["val/loss"])
    assert json.loads(cli("eval", "moved", "--json", "--checkpoint", "6")[1])["step"] == 6
    assert "train/loss" in cli("eval", "moved", "--data", "train", "--checkpoint", "best")[1]
    assert cli("export", "moved", "--out", "hf")[0] == 0
    assert load_plain("hf").config.model_type == "gpt2"
    assert len({file.stat().st_mode for file in Path("hf").iterdir()}) == 1

    for words, message in [
        (["eval", "moved", "--data", "tran"], 'Did you mean "train"'),
        (["eval", "moved", "--checkpoint", "5"], "Saved steps: 4, 6, 8"),
        (["eval", "moved", "--stage", "trian"], 'Did you mean "train"'),
        (["eval", "moved", "--task", "hotel"], "has no tasks"),
        (["generate", "moved", "--prompt", "a", "--task", "hotel"], "has no tasks"),
        (["eval", "."], "Did you mean moved"),
        (["export", "moved", "--out", "hf"], "not empty"),
    ]:
        status, shown = cli(*words)
        assert status == 2 and message in shown


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        (
            "train.optimizer=adamww",
            'train.optimizer: unknown optimizer "adamww". Did you mean "adamw"?',
        ),
        (
            "train.max_step=3",
            'train: unknown key "max_step" for stage "trainer". Did you mean "max_steps"?',
        ),
        ("train.lr=3", 'Did you mean "optimizer.lr"?'),
        ("sed=3", 'unknown key "sed" for an experiment. Did you mean "seed"?'),
        (
            "train.batch_size=many",
            'train.batch_size: expected a whole number, at least 1; got "many"',
        ),
        (
            "data.val.path=vall.csv",
            'data.val.path: "vall.csv" does not exist. Did you mean "val.csv"?',
        ),
        ("data.val.target='{answr}'", 'val.csv:2 has no column "answr". Did you mean "answer"?'),
        ("model=casual_lm", 'model: unknown model "casual_lm". Did you mean "causal_lm"?'),
        ("device=gpu", 'device: unknown device "gpu"'),
        ("device=cuda:99", "Try --device cpu"),
        ("train=null", "either train"),
    ],
)
@pytest.mark.parametrize("command", [["check"], ["train", "--logdir", "runs"]])
def test_a_mistake_exits_2_and_leaves_nothing(cli, command, override, expected):
    status, shown = cli(*command, "--config", write_config(experiment()), "--set", override)
    assert status == 2 and expected in shown
    assert "Traceback" not in shown and len(shown.splitlines()) <= 3
    assert not Path("runs").exists()


def test_debug_shows_the_traceback(cli):
    status, shown = cli("check", "--config", "absent.jsonnet", "--debug")
    assert status == 2 and "Traceback" in shown


def test_a_failure_while_running_exits_1(cli):
    Path("fail-at-4").touch()
    config = write_config(experiment(evaluators=[{"name": "toy_scripted", "values": [1]}]))
    assert cli("train", "--config", config, "--logdir", "runs")[0] == 1
    assert fw.Run("runs/exp").info["status"] == "failed"
    assert "Traceback" in Path("runs/exp/log.txt").read_text()


def test_check_marks_the_scored_tokens(cli):
    status, shown = cli("check", "--config", write_config(experiment()))
    assert status == 0 and "data.train: 22 examples" in shown
    assert "say 1 =« 1 1<|endoftext|>»" in shown


def test_list_describes_every_component(cli):
    assert "adagrad, adam, adamax, adamw" in cli("list")[1]
    assert "LAMB" in cli("list", "optimizer")[1]
    shown = cli("list", "optimizer", "adamw")[1]
    assert "fw.optim.optimizers.adamw" in shown and "0.01" in shown and "params" not in shown
    for kind, *names in map(str.split, cli("list")[1].replace(",", "").splitlines()):
        for name in names if not kind.startswith("test_") else []:
            assert cli("list", kind, name)[0] == 0
    assert cli("list", "optimiser") == (
        2,
        'error: unknown kind "optimiser". Did you mean "optimizer"?\n',
    )
    assert cli("trian") == (2, 'error: unknown command "trian". Did you mean "train"?\n')


def test_init_writes_an_experiment_that_trains(cli):
    Path("train.csv").unlink()  # the working directory would be searched first
    Path("val.csv").unlink()
    assert cli("init", "new")[0] == 0
    model = model_config()
    model["config"] = model["config"] | {"n_positions": 256}
    overrides = ["--set", f"model={json.dumps(model)}", "--set", "train.max_steps=4"]
    assert (
        cli("train", "--config", "new/experiment.jsonnet", "--logdir", "runs", *overrides)[0] == 0
    )
    assert cli("init", "new")[0] == 2
