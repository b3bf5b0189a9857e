"""What `fw runs` shows of each run."""

import logging
from collections.abc import Iterable, Iterator
from datetime import datetime
from fnmatch import fnmatchcase
from pathlib import Path

import attrs

from fw.config import UserError
from fw.core import Run
from fw.core.runs.locking import is_locked

log = logging.getLogger(__name__)


@attrs.frozen
class Listed:
    path: Path
    started: datetime
    status: str
    scores: dict[str, float | None]
    """As `stage:name`. The stage that came last is first, and its final scores lead."""

    def score(self, pattern: str | None) -> tuple[str, float | None] | None:
        """The first that matches."""
        for name, value in self.scores.items():
            if pattern is None or fnmatchcase(name, pattern) or fnmatchcase(name, f"*:{pattern}"):
                return name, value
        return None


def list_runs(folders: Iterable[Path]) -> list[Listed]:
    """All that lie in these folders, at any depth. One that is damaged is listed as such."""
    paths = {path.resolve(): path for folder in folders for path in _run_folders(folder)}
    return [_describe(path) for path in paths.values()]


def _run_folders(folder: Path) -> Iterator[Path]:
    if (folder / "run.json").exists():
        yield folder
    else:
        for inner in sorted(folder.glob("[!.]*/")):
            if not inner.is_symlink() or (inner / "run.json").exists():
                yield from _run_folders(inner)


def _describe(path: Path) -> Listed:
    try:
        run = Run(path)
        status = str(run.info.get("status"))
        if status == "running" and is_locked(path) is False:
            status = "killed"
        return Listed(path, run.started.astimezone(), status, _scores(run))
    except UserError as error:
        log.warning("%s", error)
        changed = datetime.fromtimestamp((path / "run.json").stat().st_mtime).astimezone()
        return Listed(path, changed, "damaged", {})


def _scores(run: Run) -> dict[str, float | None]:
    """A stage that has not finished has the latest values that it recorded."""
    records, scores = run.metrics, {}
    for stage in reversed(run.stages()):
        latest = {k: v for each in records if each["stage"] == stage.id for k, v in each.items()}
        final = stage.record.get("results") or {}
        values = final | {name: value for name, value in latest.items() if name not in final}
        for name in sorted(values, key=_prominence):
            is_number = values[name] is None or isinstance(values[name], int | float)
            if is_number and name not in ("step", "elapsed"):
                scores[f"{stage.id}:{name}"] = values[name]
    # A stage's counts, such as of its outputs, come after every stage's scores.
    return dict(sorted(scores.items(), key=lambda pair: "/" not in pair[0]))


def _prominence(name: str) -> tuple[bool, ...]:
    """The best checkpoint's scores lead, since that is the one which comes out."""
    is_count = "/" not in name or name == "best/step"
    return is_count, name.startswith("train/"), not name.startswith("best/")
