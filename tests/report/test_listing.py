import json
import re
from pathlib import Path

import pytest

from fw.cli import main
from fw.core.runs.locking import exclusive_lock
from tests.support import toys  # noqa: F401 (registers its components)
from tests.support.helpers import experiment, interrupt, train


def test_runs_are_listed_sorted_and_filtered(capsys):
    def listed(*words):
        capsys.readouterr()
        assert main(["runs", *words]) == 0
        lines = capsys.readouterr().out.splitlines()[1:]
        return {line.split()[0].removeprefix("runs/"): re.split("  +", line)[1:] for line in lines}

    def edit(name, **changes):
        file = Path(f"runs/{name}/run.json")
        file.write_text(json.dumps(json.loads(file.read_text()) | changes))

    slow = train(experiment(max_steps=2, optimizer={"lr": 1e-5}), "slow")
    train(experiment(max_steps=2, optimizer={"lr": 1e-2}), "quick")
    interrupt(experiment(), 2, name="stopped")
    edit("slow", started="2020-01-02T12:00:00+00:00")
    edit("stopped", started="2021-01-02T12:00:00+00:00", status="running")
    Path("runs/deep/broken").mkdir(parents=True)
    Path("runs/deep/broken/run.json").write_text("{")

    rows = listed()
    assert list(rows)[2:] == ["stopped", "slow"] and rows["deep/broken"][1] == "damaged"
    assert rows["slow"][0].startswith("2020-01-0")
    assert rows["slow"][1:] == [
        "finished",
        "train:val/loss",
        f"{slow.results['train']['val/loss']:.4g}",
    ]
    assert rows["stopped"][1:3] == ["killed", "train:train/loss"]
    with exclusive_lock(Path("runs/stopped")):
        assert list(listed("--status", "running")) == ["stopped"]
    by_loss = ["--sort", "score", "--metric", "val/loss"]
    assert list(listed(*by_loss))[:2] == ["quick", "slow"]
    assert list(listed(*by_loss, "--reverse", "--status", "finished")) == ["slow", "quick"]
    assert list(listed("--name", "s*o", "--since", "2020-06-01", "--status", "killed")) == [
        "stopped"
    ]


@pytest.mark.parametrize(("words", "told"), [(["nowhere"], "no folder nowhere"), ([], "no folder")])
def test_a_missing_folder_is_an_error(words, told, capsys):
    assert main(["runs", *words]) == 2 and told in capsys.readouterr().err
