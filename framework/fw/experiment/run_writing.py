"""The writing side of a run's folder: its lock, `run.json`, and setting stages aside."""

import logging
import os
import platform
import shutil
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from fw.base.paths import IN_MEMORY
from fw.base.process import launched_ranks
from fw.config import UserError
from fw.core import Run
from fw.core.runs import storage
from fw.core.runs.locking import exclusive_lock
from fw.core.runs.run import STAGE_KEYS, StageFolder
from fw.core.runs.upgrade import FORMAT_VERSION, check_format
from fw.experiment.plan import Plan

log = logging.getLogger(__name__)

_LIBRARIES = ("fw-train", "torch", "transformers", "tokenizers", "safetensors", "numpy", "jsonnet")
_FIRST_FILES = ("config.json", "results.json", "log.txt", "run.json", ".lock")
"""What a run has before its first stage. Until `run.json` is gone, the folder is still a run."""


@contextmanager
def locked(path: Path) -> Iterator[None]:
    foreign = path.is_dir() and any(not file.name.startswith(".") for file in path.iterdir())
    if foreign and not _has_stages(path):
        if not (path / "run.json").exists():
            raise UserError(f"{path} holds other files, and is not a run. Choose another --name.")
        Run(path)  # other tools write a run.json too
    with exclusive_lock(path):
        yield


@contextmanager
def removed_unless_begun(path: Path, keeps_folder: bool) -> Iterator[None]:
    """A new run that fails before its first stage, as on loading the model, leaves nothing."""
    is_new = not (path / "run.json").exists() and not _has_stages(path)
    try:
        yield
    except BaseException:
        with suppress(OSError):
            if is_new and {file.name for file in path.glob("[!.]*")} <= {IN_MEMORY, *_FIRST_FILES}:
                shutil.rmtree(path / IN_MEMORY, ignore_errors=True)
                for name in _FIRST_FILES:
                    (path / name).unlink(missing_ok=True)
                if not keeps_folder:
                    path.rmdir()
        raise


def _has_stages(path: Path) -> bool:
    for file in path.glob("stages/*/stage.json"):
        with suppress(UserError):
            storage.read_json(file, STAGE_KEYS)
            return True
    return False


def repair(path: Path) -> None:
    """`run.json` only describes the stages, so a lost one is begun anew."""
    try:
        storage.read_json(path / "run.json", ["format_version"])
    except UserError:
        if _has_stages(path):
            for file in path.glob("stages/*/checkpoints/step-*/model.json"):
                check_format(file.parent, storage.read_json(file))
            log.warning("%s is missing or damaged, and is made again.", path / "run.json")
            with suppress(FileNotFoundError):
                (path / "run.json").rename(storage.unused_path(path / "damaged-run.json"))
            storage.write_json(path / "run.json", {"format_version": FORMAT_VERSION})


def begin(path: Path, plan: Plan, device: torch.device) -> None:
    """Create the run, or note that another attempt at it begins."""
    earlier = Run(path).info if (path / "run.json").exists() else {}
    versions = {"python": platform.python_version(), **{n: metadata.version(n) for n in _LIBRARIES}}
    for name, version in earlier.get("versions", {}).items():
        if versions.get(name) != version:
            log.warning(
                "%s was %s and is now %s; results may differ.", name, version, versions.get(name)
            )
    info = {
        "format_version": FORMAT_VERSION,
        "status": "running",
        "started": (Run(path).started if earlier else datetime.now(UTC)).isoformat(
            timespec="seconds"
        ),
        "versions": versions,
        "hardware": {
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
            "platform": platform.platform(),
            "cores": os.cpu_count(),
            "ranks": launched_ranks(),
            "threads": torch.get_num_threads(),
        },
        "git": _git_state(plan.search.folders[0] if plan.search.folders else Path.cwd()),
        "search": list(dict.fromkeys([*earlier.get("search", []), *map(str, plan.search.roots())])),
        "data": earlier.get("data", {}),
        "moved": earlier.get("moved", {}),
    }
    storage.write_json(path / "run.json", info)


def note_moves(run: Run, moves: Mapping[str, str]) -> None:
    """Checkpoints are never rewritten, so those that name an old place find the new one here."""
    info = run.info
    earlier = {old: moves.get(new, new) for old, new in info.get("moved", {}).items()}
    storage.write_json(run.path / "run.json", info | {"moved": earlier | dict(moves)})


def summarize(run: Run, status: str) -> None:
    """Bring `run.json` and `results.json` up to date with the stages' own records."""
    data = {
        key: {name: value for name, value in used.items() if name != "config"}
        for stage in run.stages()
        for key, used in stage.record["data"].items()
    }
    components = {
        name: entry
        for stage in run.stages()
        for version in stage.record.get("code", [])
        for name, entry in version["components"].items()
    }
    summary = {"status": status, "data": data, "components": components}
    storage.write_json(run.path / "results.json", run.results)
    storage.write_json(run.path / "run.json", run.info | summary)


def archive_stages(run: Run, stages: Sequence[StageFolder]) -> None:
    archive = storage.unused_path(run.path / "replaced" / "attempt")
    (archive / "stages").mkdir(parents=True)
    for name in ("run.json", "config.json", "metrics.jsonl", "results.json"):
        with suppress(FileNotFoundError):
            shutil.copyfile(run.path / name, archive / name)
    # From the end, so that a kill never leaves a stage without the ones before it.
    for stage in reversed(stages):
        stage.path.rename(archive / "stages" / stage.id)
    log.info("Moved %s to %s.", ", ".join(stage.id for stage in stages), archive)


def _git_state(folder: Path) -> dict[str, Any] | None:
    def git(*arguments: str) -> str:
        command = ["git", "-C", str(folder), "-c", "core.fsmonitor=false", *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()

    try:
        return {"commit": git("rev-parse", "HEAD"), "modified": bool(git("status", "-s", "-uno"))}
    except (OSError, subprocess.CalledProcessError):  # no git, or no repository
        return None
