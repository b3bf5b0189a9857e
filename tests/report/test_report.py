import csv
import os
import shutil
import statistics
import subprocess
from html import escape
from pathlib import Path

import matplotlib.image
import numpy as np
import pytest

from fw.cli import main
from fw.core import write_lines
from fw.report import formats
from fw.report.curves import curves
from fw.report.tables import Score, Table, grouped, short_names
from tests.support import toys  # noqa: F401 (registers its components)
from tests.support.helpers import experiment, interrupt, train, trainer

HOSTILE = "=<script>a|b_&%"


@pytest.fixture
def runs():
    def config(prompt, seed):
        show = {"id": "show", "name": "generate", "data": "val", "decoder": {"max_new_tokens": 2}}
        made = experiment([trainer(max_steps=4), show], top={"seed": seed})
        made["data"]["val"]["prompt"] = prompt + "{question}"
        return made

    finished = [train(config("", seed), f"plain-seed{seed}") for seed in (0, 1)]
    odd = train(config(HOSTILE, 0), "odd").path / "stages/show"
    matplotlib.image.imsave(odd / "plot.png", np.eye(4))
    matplotlib.image.imsave("private.png", np.eye(5))
    (odd / "link.png").symlink_to(Path("private.png").resolve())
    interrupt(config("later", 0), 4, name="unfinished")
    with Path("runs/unfinished/metrics.jsonl").open("a") as file:
        file.write('{"stage": "tra')
    return finished


def test_every_format_has_the_scores_and_keeps_text_as_text(runs, capsys):
    outputs = [word for end in ("html", "md", "tex", "csv") for word in ("--out", f"out/r.{end}")]
    for _ in range(2):  # its own files may be replaced
        assert main(["report", "runs", *outputs]) == 0
    texts = {file.suffix: file.read_text("utf-8") for file in Path("out").iterdir()}
    losses = [run.results["train"]["val/loss"] for run in runs]
    mean, deviation = statistics.mean(losses), statistics.stdev(losses)
    cell, terminal = f"{mean:.4g} ± {deviation:.2g}", capsys.readouterr().out
    assert all(cell in text for text in (terminal, texts[".md"], texts[".html"]))
    assert cell.replace("±", r"$\pm$") in texts[".tex"] and "interrupted at train 4" in terminal
    odd, plain, unfinished = csv.DictReader(texts[".csv"].splitlines())
    assert (plain["run"], float(plain["train:val/loss deviation"])) == ("plain", deviation)
    assert odd["data.val.prompt"].startswith(f"'{HOSTILE}") and not unfinished["train:val/loss"]
    assert r"=\<script\>a\|b\_\&%" in texts[".md"]
    assert r"=\textless{}script\textgreater{}a\textbar{}b\_\&\%" in texts[".tex"]
    assert "<script" not in texts[".html"] and f"{escape(HOSTILE)}say 100" in texts[".html"]
    assert texts[".html"].count("<img") == 1 and texts[".html"].count('class="line"') == 15

    assert main(["report", "runs/odd", "--metric", "val/l*"]) == 0
    assert "perplexity" not in capsys.readouterr().out and "cut_off" not in terminal
    assert main(["report", "runs/odd", "--metric", "*"]) == 0
    assert "cut_off" in capsys.readouterr().out
    for words, told in [
        (["runs", "--metric", "val/lsos"], "Did you mean"),
        (["runs", "--out", "train.csv"], "is no report"),
        (["runs", "--out", "r.pdf"], "must end in"),
        (["out"], "is not a run"),
        (["train.csv"], "is not a run"),
    ]:
        assert main(["report", *words]) == 2 and told in capsys.readouterr().err


def test_runs_on_other_data_are_not_averaged_and_a_damaged_one_is_left_out(capsys, messages):
    train(experiment(max_steps=1), "old")
    Path("val.csv").write_text(Path("val.csv").read_text().replace("say", "tell"))
    train(experiment(max_steps=1, top={"seed": 1}), "new")
    shutil.copytree("runs/old", "runs/broken")
    Path("runs/broken/config.json").unlink()
    assert main(["report", "runs"]) == 0
    shown = capsys.readouterr().out
    assert "±" not in shown and "data.val (sha256)" in shown and "data.train" not in shown
    assert "Leaving out runs/broken" in messages.text and main(["report", "runs/broken"]) == 2


def test_a_missing_or_endless_score_is_never_averaged_away():
    row = ["a\x1b[2J\nb", Score([1.0, None], 2), Score([1.0], 2)]
    assert formats.terminal(Table(["run", "x", "y"], [row])).endswith(
        r"a\x1b[2J\nb  not finite  1 (n=1)"
    )


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_a_browser_draws_the_page(runs):
    assert main(["report", "runs", "--out", "r.html"]) == 0
    quiet = ["disable-gpu", "disable-quic", "no-first-run", "disable-background-networking"]
    quiet += ["disable-component-update", "disable-sync", "host-resolver-rules=MAP * ~NOTFOUND"]
    quiet += ["no-proxy-server", *["no-sandbox"] * (os.geteuid() == 0)]
    own = [f"user-data-dir={Path('browser').resolve()}", f"screenshot={Path('page.png').resolve()}"]
    flags = [
        f"--{flag}" for flag in ["headless", "window-size=1200,1400", "dump-dom", *quiet, *own]
    ]
    command = ["chromium", *flags, Path("r.html").resolve().as_uri()]
    page = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    assert page.count("</svg>") == 5 and "<script" not in page
    pixels = matplotlib.image.imread("page.png")[..., :3]
    orange = (pixels[..., 0] > 0.8) & (abs(pixels[..., 1] - 0.45) < 0.15) & (pixels[..., 2] < 0.35)
    assert orange.any(0).sum() > 100  # the second group's curves, and not only its keys


def test_the_largest_numbers_crash_no_format(capsys):
    for seed, values in enumerate([[1e308, -1.7e308], [-1.7e308, 1.7e308]]):
        run = train(experiment(max_steps=2, report_every_n=1, top={"seed": seed}), f"seed{seed}")
        records = [r | {"train/loss": v} for r, v in zip(run.metrics, values, strict=True)]
        write_lines(run.path / "metrics.jsonl", records)
        run.stage().update(results={"step": 2, "a/x": values[1], "a/y": 1e308, "a/z": 10**400})
    outputs = [word for end in ("html", "md", "tex", "csv") for word in ("--out", f"r.{end}")]
    assert main(["report", "runs", *outputs]) == 0 and "1e+308 ± 0" in capsys.readouterr().out
    assert "in units of 1e+308" in Path("r.html").read_text("utf-8")


def test_the_page_has_bands_outputs_side_by_side_and_training_values_on_request(runs):
    words = ["report", "runs", "--metric", "val/loss", "--metric", "train/loss"]
    assert main([*words, "--out", "r.html", "--out", "r.csv"]) == 0
    page = Path("r.html").read_text("utf-8")
    assert '<g class="band">' in page and "plain: the mean of 2 seeds" in page
    assert "<th>prompt</th><th>odd</th><th>plain-seed0</th>" in page
    assert "<th>val/loss</th><th>train/loss</th>" in page
    last = statistics.mean(run.metrics[-1]["train/loss"] for run in runs)
    rows = csv.DictReader(Path("r.csv").read_text("utf-8").splitlines())
    [row] = [each for each in rows if each["run"] == "plain"]
    assert float(row["train:train/loss"]) == pytest.approx(last)


def test_a_band_is_the_mean_and_the_deviation_over_the_seeds(runs):
    [line] = curves(grouped(runs))["train"]["train/loss"]
    losses = np.array([[record["train/loss"] for record in run.metrics] for run in runs])
    assert [value for _, value in line.points] == pytest.approx(losses.mean(0))
    assert line.deviations == pytest.approx(losses.std(0, ddof=1))


def test_a_heading_is_as_short_as_it_can_be_and_still_be_told_apart():
    names = ["stages.a.optimizer.lr", "stages.b.optimizer.lr", "model.rank", "groups.0", "x.run"]
    assert short_names(names, ".") == [
        "a.optimizer.lr",
        "b.optimizer.lr",
        "rank",
        "groups.0",
        "x.run",
    ]
