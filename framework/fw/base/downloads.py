"""Public files: a local copy, or else a checked download."""

import logging
import os
import re
import sys
from contextlib import suppress
from pathlib import Path, PurePosixPath

import attrs

from fw.base.errors import UserError, summarize
from fw.base.paths import cache_folder, file_sha256

log = logging.getLogger(__name__)


@attrs.frozen
class PublicFile:
    """`$FW_DATA/<file>` if that exists, else a checked download into the user's cache."""

    url: str
    sha256: str
    file: str

    def __attrs_post_init__(self) -> None:
        if not re.fullmatch(r"[0-9a-fA-F]{64}", self.sha256):
            raise UserError("expected the 64 hex digits that sha256sum prints.", ".sha256")
        path = PurePosixPath(self.file)
        if path.is_absolute() or ".." in path.parts or not path.name:
            raise UserError('expected a path inside $FW_DATA, such as "e2e/dev.csv".', ".file")

    def fetch(self) -> Path:
        shared = os.environ.get("FW_DATA")
        local = Path(shared).expanduser() / self.file if shared else None
        if local is None or not local.is_file():
            return self._download()
        if (found := file_sha256(local)) != self.sha256.lower():
            raise UserError(
                f"{local} has sha256 {found}, not {self.sha256}. "
                "Restore the published file, or name yours by its path."
            )
        return local

    def _download(self) -> Path:
        import pooch

        target = cache_folder() / "downloads" / self.sha256.lower() / PurePosixPath(self.file).name
        if not target.exists():
            log.info("Downloading %s", self.url)
        pooch.get_logger().setLevel(logging.WARNING)
        try:
            digest, is_watched = f"sha256:{self.sha256}", sys.stderr.isatty()
            pooch.retrieve(self.url, digest, target.name, target.parent, progressbar=is_watched)
        except (OSError, ValueError) as error:
            raise UserError(
                f"cannot download {self.url} ({summarize(error)})\n"
                f"Check the url and the sha256, or put the file at $FW_DATA/{self.file}."
            ) from error
        with suppress(OSError):
            os.utime(target.parent)  # `fw cache` prunes by the time of last use
        return target
