"""Training on two ranks, comparably. Each runs `main` on a JSON file that holds the job."""

import importlib
import json
import logging
import sys
import traceback
from pathlib import Path

import fw
from fw.base.process import current_rank, exit_with_launcher
from fw.config.construct import walk
from fw.core.runtime.launch import launch
from fw.testing.dropout import without_dropout


def train_on_two_ranks(experiment: fw.Experiment, logdir: Path) -> fw.Run:
    plan = experiment.plan
    parts = walk([[*plan.data.values()], [[each.config, each.model] for each in plan.stages]])
    names = {part.component.factory.__module__ for part in parts if isinstance(part, fw.Lazy)}
    assert "__main__" not in names, "Another process cannot import a script's own components."
    job = {
        "config": experiment.config,
        "name": experiment.name,
        "folder": next(map(str, plan.search.folders), None),
        "path": sys.path,
        "modules": {name: sys.modules[name].__file__ for name in sorted(names)},
    }
    logdir.mkdir(parents=True, exist_ok=True)
    file = logdir / "job.json"
    file.write_text(json.dumps(job), encoding="utf-8")
    status = launch(2, "fw.testing", [str(file)])
    errors = sorted(logdir.glob("job.*.error"), key=lambda path: path.stat().st_mtime_ns)
    assert status == 0, errors[0].read_text("utf-8") if errors else f"Exit status {status}."
    return fw.Run(logdir / experiment.name)


def main(file: Path) -> None:
    exit_with_launcher()
    job = json.loads(file.read_text(encoding="utf-8"))
    sys.path[:] = job["path"]
    logging.getLogger("fw").setLevel(logging.WARNING)
    try:
        for module, source in job["modules"].items():
            try:
                importlib.import_module(module)
            except ModuleNotFoundError:  # it was loaded by its file name
                fw.load_plugin(source)
        with without_dropout():
            fw.Experiment(job["config"], job["name"], job["folder"]).train(file.parent)
    except Exception:
        file.with_suffix(f".{current_rank()}.error").write_text(traceback.format_exc(), "utf-8")
        sys.exit(1)
