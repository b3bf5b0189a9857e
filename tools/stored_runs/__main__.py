"""Only calls that both releases have are used here. The package's docstring says how to run it."""

import argparse
import hashlib
import json
import logging
import os
import platform
import shutil
import signal
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

import fw
import fw.cli
import fw_parsing
from tools.stored_runs import cases, inputs
from tools.stored_runs.cases import Config

STORED = Path(__file__).parents[2] / "tests" / "release" / "stored"
_PLUGIN = "tempered.py"
_RATE = "stages.train.optimizer.lr"


class _StopAt(logging.Handler):
    """Sends this process SIGTERM when the trainer reports a step."""

    def __init__(self, step: int) -> None:
        super().__init__()
        self._report = f"train {step}/{cases.STEPS} "

    def emit(self, record: logging.LogRecord) -> None:
        if record.getMessage().startswith(self._report):
            signal.raise_signal(signal.SIGTERM)


def _interrupt(config: Config, folder: Path, step: int) -> Any:
    logger, handler = logging.getLogger("fw"), _StopAt(step)
    logger.addHandler(handler)
    try:
        fw.Experiment(config, "half").train(folder)
    except KeyboardInterrupt:
        return fw.Run(folder / "half")
    finally:
        logger.removeHandler(handler)
    raise RuntimeError(f"{folder} ran to its end")


def _figures(run: Any) -> Config:
    return {
        "results": run.results,
        "losses": [[each["stage"], each["step"], each["train/loss"]] for each in run.metrics],
        "scores": fw.evaluate(run),
    }


def _behaviour(run: Any, config: Config) -> Config:
    """What its model makes of texts."""
    kind, model = config["model"]["name"], run.load_model()
    if kind == "classifier":
        return {"predictions": fw.predict(run, [{"word": word} for word in inputs.WORDS[:4]])}
    if kind == "masked_lm":
        return {}
    prompts = ["cat saw ox", "emu saw bee"] if kind == "parser" else ["cat=", "heron="]
    plain: Config = {"chat": False} if config["data"]["train"]["name"] == "chat" else {}
    rows = fw.generate(run, prompts, {"name": "greedy", "max_new_tokens": 4}, **plain)
    found: Config = {
        "outputs": {row["prompt"]: row["output"] for row in rows},
        "stop_tokens": sorted(model.stop_tokens()),
        "max_length": model.text.max_length,
    }
    if kind == "parser":
        return found
    [example] = model.text.encode(["heron="], ["noreh"])
    with torch.no_grad():
        logits = model(fw.Batch([example]))
        first = model.begin([example.prompt]).logits[0]
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor(example.target))
    tokens = {"prompt": example.prompt, "target": example.target}
    return found | {"probe": tokens | {"loss": float(loss), "first": int(first.argmax())}}


def _write_runs(folder: Path, config: Config, stop: int = 2) -> Config:
    whole = fw.Experiment(config, "whole").train(folder)
    half = _interrupt(config, folder, stop)
    expected: Config = {"config": config, "whole": _figures(whole), "half": _figures(half)}
    if folder.name in cases.KEPT_WHOLE[folder.parent.name]:
        fw.export(whole, folder / "export", format="fw")
        expected |= {"stored": ["whole", "half"], **_behaviour(whole, config)}
    else:
        shutil.rmtree(folder / "whole")
        expected |= {"stored": ["half"], **_behaviour(half, config)}
    if folder.as_posix() == cases.MISDECODED:
        del expected["outputs"]
    return expected


def _write_continued(folder: Path, begun: Path) -> Config:
    for name in ("whole", "half"):
        shutil.copytree(begun / "half", folder / name)
    return _write_runs(folder, json.loads((begun / "expected.json").read_bytes())["config"], stop=3)


def _write_misread(folder: Path) -> Config:
    half = _interrupt(cases.MISREAD, folder, 2)
    figures = {"half": _figures(half), "loss_on_names": fw.evaluate(half, "names")["names/loss"]}
    return {"config": cases.MISREAD, **figures}


def _write_sweeps(folder: Path) -> Config:
    """A grid that lacks its last value, and a search that has used its budget."""
    folder.mkdir(parents=True)
    _write_json(folder / "experiment.jsonnet", cases.SWEPT)
    shared = ["sweep", "--config", f"{folder}/experiment.jsonnet", "--logdir", str(folder)]
    grid = [*shared, "--name", "grid", "--vary", f"{_RATE}=0.03"]
    wider = [*grid[:-1], f"{grid[-1]},0.1"]
    search = [*shared, "--name", "search", "--vary", f"{_RATE}=0.01..0.1:log"]
    search += ["--trials", "1", "--metric", "val/loss"]

    def results(command: list[str], name: str) -> Config:
        if fw.cli.main(command):
            raise RuntimeError(f"fw {' '.join(command)} failed")
        trials = sorted(file.parent for file in (folder / name).glob("*/run.json"))
        return {trial.name: fw.Run(trial).results for trial in trials}

    widened = results(wider, "grid")
    shutil.rmtree(folder / "grid")
    results(grid, "grid")
    return {
        "grid": {"command": wider, "then": widened},
        "search": {"command": search, "then": results(search, "search")},
    }


def _make_relative(folder: Path, root: Path) -> None:
    """A changed file's checksum changes in the records that hold it, and so on."""
    for left_over in [*folder.rglob(".lock"), *folder.rglob("predictions")]:
        shutil.rmtree(left_over) if left_over.is_dir() else left_over.unlink()
    kinds = (".json", ".jsonl", ".txt")
    files = {file: file.read_bytes() for file in folder.rglob("*") if file.suffix in kinds}
    plugins = Path(fw_parsing.__file__).parents[1]
    texts = {f"{root}/": "", str(root): ".", f"{plugins}/": "", platform.platform(): "Linux"}
    changes = {old.encode(): new.encode() for old, new in texts.items()}
    while changes:
        checksums = {}
        for file, before in files.items():
            for old, new in changes.items():
                files[file] = files[file].replace(old, new)
            if files[file] != before:
                checksums[_sha256(before)] = _sha256(files[file])
        changes = checksums
    for file, content in files.items():
        file.write_bytes(content)


def _sha256(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()


def _write_json(path: Path, content: Config) -> None:
    path.write_text(json.dumps(content, indent=1) + "\n", "utf-8")


def _writers(release: str) -> dict[str, Callable[[Path], Config]]:
    writers: dict[str, Callable[[Path], Config]] = {
        name: partial(_write_runs, config=config) for name, config in cases.CASES[release].items()
    }
    if release == cases.FIRST:
        writers["misread"] = _write_misread
    else:
        for name, begun in cases.CONTINUED.items():
            writers[name] = partial(_write_continued, begun=Path(cases.FIRST, begun))
    return writers | {"sweeps": _write_sweeps}


def main() -> None:
    parser = argparse.ArgumentParser(description="Has the installed release write stored runs.")
    parser.add_argument("release", choices=list(cases.CASES))
    parser.add_argument("names", nargs="*", metavar="CASE", help="by default, all")
    arguments = parser.parse_args()
    if Path(fw.__file__).is_relative_to(STORED.parents[2] / "framework"):
        parser.error("this Python has the checkout's fw. Use one that has the release.")

    inputs.write_bases(STORED / "bases")
    inputs.write_data(STORED / "data")
    if not (STORED / _PLUGIN).exists():
        shutil.copyfile(Path(__file__).with_name(_PLUGIN), STORED / _PLUGIN)
    # A day back, so that a stored date is never taken for that of the test.
    os.environ["TZ"] = "UTC+24"
    time.tzset()
    torch.set_num_threads(1)
    writers = _writers(arguments.release)
    with TemporaryDirectory() as scratch:
        root = Path(scratch).resolve() / "stored"
        shutil.copytree(STORED, root)
        os.chdir(root)
        os.environ["FW_CACHE"] = str(root.with_name("cache"))
        fw.load_plugin(_PLUGIN)
        for name in arguments.names or writers:
            folder = Path(arguments.release, name)
            for earlier in (folder, STORED / folder):
                shutil.rmtree(earlier, ignore_errors=True)
            _write_json(folder / "expected.json", writers[name](folder))
            _make_relative(folder, root)
            shutil.copytree(folder, STORED / folder)


if __name__ == "__main__":
    main()
