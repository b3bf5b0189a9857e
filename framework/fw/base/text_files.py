"""The one place where a user's file becomes text: compression, encoding and line endings."""

import io
import json
import logging
import math
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from lzma import LZMAError
from pathlib import Path
from typing import IO, Any
from zipfile import BadZipFile, ZipFile

from fw.base.errors import UserError
from fw.base.limits import MAX_CHARACTERS, too_long

if sys.version_info >= (3, 14):
    from compression.zstd import ZstdError
else:
    from backports.zstd import ZstdError

log = logging.getLogger("fw.files")
"""Tells what was detected at the level DEBUG, which `fw check` shows."""

_ADVICE = "Name its encoding, such as encoding: 'cp1250', or save it as UTF-8."
_BINARY_ADVICE = "Save it as UTF-8 text or, if it is an archive such as a .tar, unpack it."
_ACCENTED_WORD = re.compile(r"\w{0,20}[^\x00-\x7f]\w{0,20}")
# Almost any bytes decode as Windows-1252, but those of other code pages give text like this.
_NOT_WESTERN = re.compile(
    r"[À-ÿ]{4}|[^\x00-\x7f]{6}|[a-z][ŠŽŸ]|[a-z][\u201aƒ„†‡\u02c6‰\u02dc³¹¿¼½¾±][a-z]|\ufffd"
)


def uncompressed_suffix(path: Path) -> str:
    """Such as ".csv" for rows.CSV.bz2."""
    from fsspec.utils import infer_compression

    name = Path(path.name.lower())
    return name.with_suffix("").suffix if infer_compression(name.name) else name.suffix


class TextFile:
    """Read in pieces, and as often as wanted. Every line ending becomes a line feed."""

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        if path.is_dir():
            raise UserError(f"{path} is a folder. Name a file in it.")
        self.path, self._given_encoding = path, encoding
        self._piped: bytes | None = None
        with self.binary() as file:
            self.start: bytes = file.read(4096)

    @contextmanager
    def binary(self) -> Iterator[Any]:
        from fsspec.compression import compr as decompressors
        from fsspec.utils import infer_compression

        try:
            if self._piped is None and not self.path.is_file():
                self._piped = self.path.read_bytes()  # a pipe can be read only once
            with self.path.open("rb") if self._piped is None else io.BytesIO(self._piped) as file:
                # gzip goes by its signature, since browsers unpack it and leave the name.
                name = infer_compression(self.path.name.lower().removesuffix(".gz"))
                compression = "gzip" if file.read(2) == b"\x1f\x8b" else name
                file.seek(0)
                if compression == "zip":
                    member = self._only_member(file)
                    yield decompressors[compression](file, mode="rb", filename=member)
                else:
                    yield decompressors[compression](file, mode="rb")
        except (OSError, EOFError, zlib.error, LZMAError, ZstdError, BadZipFile) as error:
            raise UserError(f"cannot read {self.path} ({error}). Is it damaged?") from error

    def _only_member(self, archive: IO[bytes]) -> str:
        names = ZipFile(archive).namelist()
        files = [name for name in names if not name.endswith("/") and "__MACOSX/" not in name]
        if len(files) != 1:
            raise UserError(
                f"{self.path} holds {len(files)} files. Unpack it, and name the folder."
            )
        return files[0]

    @contextmanager
    def open(self) -> Iterator[IO[str]]:
        try:
            with self._decoded(self.encoding) as text:
                yield text
        except UnicodeError as error:
            numbered = enumerate(self._lines(self.encoding, "replace"), 1)
            number = 1
            with suppress(UnicodeError):  # UTF-16 without its mark fails even so
                number = next((number for number, line in numbered if "\ufffd" in line), 1)
            raise UserError(f"{self.path}:{number} is not {self.encoding}. {_ADVICE}") from error

    def lines(self) -> Iterator[str]:
        """With their endings."""
        with self.open() as text:
            for number, line in enumerate(iter(lambda: text.readline(MAX_CHARACTERS + 1), ""), 1):
                if len(line) > MAX_CHARACTERS:
                    raise too_long(f"{self.path}:{number}")
                yield line.removeprefix("\ufeff")  # files that were joined keep their marks

    def read(self) -> str:
        with self.open() as text:
            if len(content := text.read(MAX_CHARACTERS + 1)) > MAX_CHARACTERS:
                raise too_long(str(self.path), "Split it.")
        return content

    def announce(self, finding: str) -> None:
        log.debug("%s: read as %s, in %s.", self.path.name, finding, self.encoding)

    @cached_property
    def encoding(self) -> str:
        # UTF-16 and UTF-32 go by their mark or their zeros: other guesses take Shift JIS for them.
        name = self._given_encoding or json.detect_encoding(self.start)
        try:
            if "\0" in (self.start or b" ").decode(name, "ignore"):
                raise UserError(f"{self.path} is not a text file. {_BINARY_ADVICE}")
        except LookupError as error:
            problem = f'unknown encoding "{name}". Use a name of Python\'s, such as cp1250.'
            raise UserError(problem, ".encoding") from error
        if self._given_encoding or name != "utf-8" or self._is_utf_8():
            return name
        self._check_western()
        return "Windows-1252"

    def _is_utf_8(self) -> bool:
        from charset_normalizer import from_bytes

        with self._decoded("latin-1") as text:
            chunks = iter(lambda: text.read(2**20), "")
            sample = next((chunk for chunk in chunks if not chunk.isascii()), "")
            sample += text.readline(4 * MAX_CHARACTERS)  # so that it ends between characters
        return bool(
            from_bytes(sample.encode("latin-1"), cp_isolation=["utf_8"], threshold=math.inf)
        )

    def _check_western(self) -> None:
        example = ""
        for number, line in enumerate(self._lines("cp1252", "replace"), 1):
            if line.isascii():
                continue
            if _NOT_WESTERN.search(line) or _is_also_utf_8(line):
                raise UserError(
                    f"{self.path} is not UTF-8 throughout, and line {number} does not look like "
                    f"Windows-1252. {_ADVICE}"
                )
            example = example or f"line {number} has {_accented_words(line)}"
        log.warning(
            "%s is not UTF-8, so it is read as Windows-1252, in which %s. Is that wrong? %s",
            self.path,
            example,
            _ADVICE,
        )

    @contextmanager
    def _decoded(self, encoding: str, errors: str = "strict") -> Iterator[IO[str]]:
        with self.binary() as file, io.TextIOWrapper(file, encoding, errors) as text:
            yield text

    def _lines(self, encoding: str, errors: str) -> Iterator[str]:
        with self._decoded(encoding, errors) as text:
            yield from iter(lambda: text.readline(MAX_CHARACTERS), "")


def _accented_words(line: str) -> str:
    return ", ".join(map(repr, _ACCENTED_WORD.findall(line)[:3]))


def _is_also_utf_8(western: str) -> bool:
    return "\ufffd" not in western.encode("cp1252").decode("utf-8", "replace")
