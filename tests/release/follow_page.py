"""Does what a released page says, in the working folder: `python follow_page.py PAGE`.

Each page needs a process of its own, since pages register the same names.
"""

import importlib
import json
import re
import shlex
import sys
import textwrap
from pathlib import Path

import torch

import fw
import fw.testing
from fw.cli import main

_BLOCK = re.compile(r"```(\w+)\n(.*?)```", re.DOTALL)
_MODEL = {
    "name": "causal_lm",
    "config": {"model_type": "gpt2", "n_layer": 1, "n_embd": 8, "n_head": 2, "n_positions": 32},
}


def follow(blocks):
    """A block that begins with a file's name is saved as that file, and any other is run."""
    names = {"__name__": "__main__", "fw": fw, "torch": torch}
    for language, code in blocks:
        if named := re.match(r"(?:#|//) (\S+\.\w+)[\n,]", code):
            Path(named[1]).write_text(code, "utf-8")
        elif language == "python":
            exec(code, names)
        elif language == "sh":
            for line in code.splitlines():
                command(line)
    return names


def command(line):
    assert main(shlex.split(line, comments=True)[1:]) == 0, line


def in_python(blocks):
    return [(language, code) for language, code in blocks if language == "python"]


def experiment(keep=(), **train):
    rows = "".join(f"{word}=,{word.upper()},{len(word)},a\n" for word in ["cat", "ox", "heron"])
    Path("rows.csv").write_text(f"prompt,target,rating,city\n{rows}", "utf-8")
    table = {"name": "table", "path": "rows.csv", "prompt": "{prompt}", "target": "{target}"}
    settings = {"max_steps": 6, "batch_size": 3, "report_every_n": 1, "optimizer": {"lr": 0.03}}
    data = {"train": table | ({"keep": keep} if keep else {})}
    return {"device": "cpu", "model": _MODEL, "data": data, "train": settings | train}


def assert_learns(run):
    assert run.metrics[-1]["train/loss"] < run.metrics[0]["train/loss"]


def concepts(blocks):
    assert fw.generate(follow(blocks)["run"], ["ox="])[0]["output"] == "OX"


def examples(blocks):
    follow(blocks)
    results = fw.Run("runs/adding").results
    assert results["imitate"]["val/loss"] < 1 and results["reinforce"]["val/reward"] > 0.4
    assert "val/hardest" in Path("report.html").read_text("utf-8")


def notebooks(blocks):
    losses = follow(blocks)["run"].to_pandas()["train/loss"]
    assert losses[1] < losses[0] / 2


def plugins(blocks):
    Path("exp.jsonnet").write_text(json.dumps(experiment()), "utf-8")
    names = follow(blocks)
    assert_learns(fw.Run("runs/exp"))
    assert_learns(fw.Experiment(experiment(algorithm="plain"), "plain").train("runs"))
    if "RatedDistillation" in names:
        objective = {"name": "rated_distillation", "teacher": _MODEL}
        config = experiment(keep=["rating"], objective=objective)
        assert_learns(fw.Experiment(config, "rated").train("runs"))


def new_method(blocks):
    """The package is imported from its folder, where the page installs it."""
    (_, start), (_, code), (_, line), (_, rest) = blocks
    command(start)
    Path("mean_teacher/src/mean_teacher/__init__.py").write_text(code, "utf-8")
    smoke = Path("mean_teacher/experiments/smoke.jsonnet")
    text, count = re.subn(r"(?m)^ *objective:.*\n", line, smoke.read_text("utf-8"))
    assert count == 1
    smoke.write_text(text, "utf-8")
    importlib.invalidate_caches()
    fw.load_plugin("mean_teacher")
    fw.testing.check(smoke, only=["resume", "micro_batches"])
    sweep, report = (line for line in rest.splitlines() if line.startswith("fw "))
    command(f"{sweep} --plugin mean_teacher")
    command(report)
    assert "weight=1" in Path("report.html").read_text("utf-8")


def grpo(blocks):
    follow(in_python(blocks))
    for file in ("mentions.py", "ranked.py"):
        exec(Path(file).read_text("utf-8"), {"__name__": "__main__", "fw": fw})
    algorithm = {"name": "ranked_grpo", "reward": "mentions", "decoder": {"max_new_tokens": 20}}
    run = fw.Experiment(experiment(keep=["city"], algorithm=algorithm)).train("runs")
    assert run.metrics[-1]["train/reward"] > run.metrics[0]["train/reward"]


def logging(blocks):
    [(_, step)] = in_python(blocks)
    start = "def __init__(self, training: fw.Training):\n    self.training = training\n"
    body = textwrap.indent(start + step, "    ")
    follow([("python", f"@fw.register('algorithm', 'logging')\nclass Logging:\n{body}")])
    run = fw.Experiment(experiment(algorithm="logging")).train("runs")
    [text] = run.stage().logged.media()
    assert text.name == "train/first_prompt" and text.value.endswith("=")


if __name__ == "__main__":
    page = Path(sys.argv[1])
    globals()[page.stem.replace("-", "_")](_BLOCK.findall(page.read_text("utf-8")))
