"""What fw keeps in the user's cache. The folder may hold other things, which are never touched."""

import json
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import attrs
import filelock

from fw.base.paths import cache_folder

_KEY = r"[0-9a-f]{64}"
_FOLDERS = {
    "tokens": re.compile(rf"{_KEY}|\.{_KEY}(\.old)?\.partial"),
    "downloads": re.compile(_KEY),
    "checksums": re.compile(_KEY),
}
_ARRAYS = re.compile(rf"{_KEY}\.safetensors")


@attrs.frozen
class Entry:
    path: Path
    bytes: int
    last_used: float

    @property
    def kind(self) -> str:
        return self.path.parent.name

    @property
    def description(self) -> str:
        if self.kind == "downloads":
            return ", ".join(file.name for file in self.path.iterdir())
        if self.path.name.startswith("."):
            return "unfinished"
        with suppress(OSError, ValueError, KeyError, TypeError):
            manifest = json.loads((self.path / "manifest.json").read_bytes())
            first, count = manifest["source"]
            more = f" and {count - 1:,} more" if count > 1 else ""
            return f"{manifest['summary']['examples']:,} examples of {first}{more}"
        return ""

    def remove(self) -> bool:
        """Unless it is being written. A run that has it open goes on reading it."""
        if self.path.is_file() or self.path.is_symlink():
            self.path.unlink()
            return True
        key = self.path.name.lstrip(".").partition(".")[0]
        with suppress(filelock.Timeout), filelock.FileLock(self.path.with_name(f"{key}.lock"), 0):
            shutil.rmtree(self.path)
            return True
        return False


def entries() -> Iterator[Entry]:
    for path in sorted(cache_folder().glob("*/*")):
        if _FOLDERS.get(path.parent.name, _ARRAYS).fullmatch(path.name):
            with suppress(FileNotFoundError):  # a run has just renamed it
                files = [path] if path.is_file() else list(path.iterdir())
                yield Entry(path, sum(file.stat().st_size for file in files), path.stat().st_mtime)
