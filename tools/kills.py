"""Kills the smoke experiments at random moments, and compares their ends with unbroken runs.

python -m tools.kills [--kills 20] [EXPERIMENT ...]
"""

import argparse
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import fw
import fw.cli
from fw.base.paths import file_sha256

SMOKE = sorted((Path(__file__).parents[1] / "experiments").glob("*/smoke.jsonnet"))
MOMENTS = ("any moment", "a save", "a change of stage")
_TIMEOUT = 600


def outcome(path: Path) -> dict[str, Any]:
    """All that a run leaves, but for timings and the checkpoints before each stage's last."""
    run = fw.Run(path)
    records = [{k: v for k, v in each.items() if k != "elapsed"} for each in run.metrics]
    found = {"status": run.info["status"], "results": run.results, "metrics": records}
    for stage in run.stages():
        last = stage.checkpoints.all()[-1].path
        for file in [*stage.path.glob("*"), *stage.path.glob("predictions/*"), *last.iterdir()]:
            if file.is_file() and file.name != "checkpoint.json":
                found[str(file.relative_to(path))] = file_sha256(file)
    return found


def _train(words: list[str], output: Path) -> None:
    with output.open("w") as file, redirect_stderr(file), redirect_stdout(file):
        sys.exit(fw.cli.main(words))


def _trigger(moment: str, run: Path, delay: float) -> Callable[[], bool]:
    """After the delay, the first moment of that kind."""
    start, seen = time.monotonic() + delay, None

    def due() -> bool:
        nonlocal seen
        if time.monotonic() < start:
            return False
        if moment == "a save":
            return any(run.glob("stages/*/checkpoints/.step-*"))
        if moment == "a change of stage":  # results.json is replaced as a stage begins
            now = (
                (run / "results.json").stat().st_mtime_ns if (run / "results.json").exists() else 0
            )
            before, seen = now if seen is None else seen, now
            return now != before
        return True

    return due


def kill_repeatedly(
    config: Path, kills: int, folder: Path, seed: int = 0
) -> tuple[Counter[str], list[str]]:
    """Runs it to its end until it has been killed that often. Returns the kills and the faults."""
    os.environ["OMP_NUM_THREADS"] = "1"
    # Forked from a process that has only imported, so that no kill is wasted on the imports.
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["fw.cli", "fw.experiment", "fw.models"])
    words = ["train", "--config", str(config), "--logdir", str(folder), "--device", "cpu", "--name"]
    began = time.monotonic()
    command = [sys.executable, "-m", "fw", *words, "unbroken"]
    subprocess.run(command, check=True, capture_output=True)
    seconds, expected = time.monotonic() - began, outcome(folder / "unbroken")
    chance, rounds = random.Random(seed), 0
    faults: list[str] = []
    done: Counter[str] = Counter()
    while done.total() < kills and not faults:
        run, rounds = folder / f"broken-{rounds}", rounds + 1
        while True:
            moment = MOMENTS[done.total() % len(MOMENTS)]
            how = chance.choice([signal.SIGKILL, signal.SIGTERM])
            process = processes.Process(target=_train, args=([*words, run.name], folder / "output"))
            process.start()
            due = _trigger(moment, run, chance.uniform(0.1, seconds / 2 / rounds**0.5))
            while done.total() < kills and process.is_alive():
                try:
                    if due():
                        (process.kill if how == signal.SIGKILL else process.terminate)()
                        break
                except FileNotFoundError:  # it renamed a folder meanwhile
                    continue
                time.sleep(0.001)
            process.join(_TIMEOUT)
            if process.exitcode not in (128 + how, -how):
                break
            done[f"{how.name} at {moment}"] += 1
        if process.exitcode != 0:
            faults.append(
                f"exit status {process.exitcode}: {(folder / 'output').read_text()[-999:]}"
            )
            process.kill()
        else:
            found = outcome(run)
            faults += [k for k in sorted({*expected, *found}) if expected.get(k) != found.get(k)]
    return done, faults


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiments", nargs="*", type=Path, default=SMOKE)
    parser.add_argument("--kills", type=int, default=20, help="for each experiment")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args(argv)
    total: Counter[str] = Counter()
    failed = False
    for config in arguments.experiments:
        with tempfile.TemporaryDirectory() as folder:
            kills, faults = kill_repeatedly(config, arguments.kills, Path(folder), arguments.seed)
        verdict = f"DIFFERS: {', '.join(faults)}" if faults else "no difference"
        print(f"{config.parent.name}/{config.name}: {kills.total()} kills, {verdict}", flush=True)
        total, failed = total + kills, failed or bool(faults)
    print(f"{total.total()} kills:", ", ".join(f"{n} {kind}" for kind, n in sorted(total.items())))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
