"""From what a user names, such as a folder, a glob or a list, to the files that are read."""

from collections.abc import Callable, Sequence
from pathlib import Path

from fw.base.paths import files_in, is_glob, matches
from fw.base.text_files import log
from fw.config import UserError

TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet", ".xlsx")

_NAMED = 5


def list_files(
    paths: Path | Sequence[Path], is_wanted: Callable[[Path], bool], wanted: str
) -> list[Path]:
    """A folder gives the files that are `wanted`, and a glob all that it matches, each in order."""
    files = []
    for path in [paths] if isinstance(paths, Path) else paths:
        if path.is_dir():
            files += _in_folder(path, is_wanted, wanted)
        else:
            files += (not path.exists() and is_glob(str(path)) and matches(path)) or [path]
    if not files:
        raise UserError("give at least one file.", ".path")
    return files


def _in_folder(folder: Path, is_wanted: Callable[[Path], bool], wanted: str) -> list[Path]:
    present = files_in(folder)
    chosen = list(filter(is_wanted, present))
    advice = f"A glob chooses any files, as in path: '{folder.name}/**/*'."
    if not chosen:
        found = f"It has {some_names(present, folder)}. {advice}" if present else "It is empty."
        raise UserError(f"{folder} has no {wanted}. {found}", ".path")
    if left_out := sorted(set(present) - set(chosen)):
        log.warning(
            "%s: reading only its %s, and leaving out %d of its %d files: %s. %s",
            folder,
            wanted,
            len(left_out),
            len(present),
            some_names(left_out, folder),
            advice,
        )
    log.info("%s: reading %s.", folder.name, some_names(chosen, folder))
    return chosen


def some_names(files: Sequence[Path], folder: Path) -> str:
    names = ", ".join(str(file.relative_to(folder)) for file in files[:_NAMED])
    return f"{names} and {len(files) - _NAMED:,} more" if len(files) > _NAMED else names
