"""Replacing a report only if it is still as fw wrote it. A hidden file beside it has its hash."""

import hashlib
import logging
import shutil
from pathlib import Path

from fw.base.paths import file_sha256
from fw.config import UserError
from fw.core.runs import storage
from fw.report.formats import is_report

log = logging.getLogger(__name__)


def _hash_file(report: Path) -> Path:
    return report.with_name(f".{report.name}.sha256")


def check_replaceable(file: Path) -> None:
    if not file.exists():
        return
    if not is_report(file):
        raise UserError(f"{file} exists, and is no report of fw's. Name a new file.", "--out")
    if _hash_file(file).exists() and file_sha256(file) not in _hash_file(file).read_text("ascii"):
        raise UserError(
            f"{file} has been edited since fw wrote it. Name a new file, or remove it.", "--out"
        )


def write_report(file: Path, text: str) -> None:
    check_replaceable(file)
    file.parent.mkdir(parents=True, exist_ok=True)
    old, new = file_sha256(file) if file.exists() else "", hashlib.sha256(text.encode()).hexdigest()
    if old not in ("", new) and not _hash_file(file).exists():
        kept = shutil.copyfile(file, storage.unused_path(file.with_name(f"{file.name}.old")))
        log.warning("Whether %s was edited cannot be told, so it is kept as %s.", file, kept)
    # With both hashes, a kill between the two writes leaves a report that may be replaced.
    storage.write_text(_hash_file(file), f"{new}\n{old}\n")
    storage.write_text(file, text)
