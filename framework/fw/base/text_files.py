"""The one place where a user's file becomes text: compression, encoding and line endings."""

import codecs
import gzip
import io
import json
import logging
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from fw.base.errors import UserError

log = logging.getLogger("fw.files")
"""Tells what was detected at the level DEBUG, which `fw check` shows."""

MAX_CHARACTERS = 2**24
"""In one record: a line, a cell, a JSON object, a document, or an experiment file."""
MAX_NESTING = 100

WINDOWS = "cp1252"
_CHUNK = 2**20
# Any bytes decode as Windows-1252, but those of other code pages give text like this.
_NOT_WESTERN = re.compile(
    r"[À-ÿ]{4}|[^\x00-\x7f]{6}|[a-z][ŠŽŸ]|[a-z][\u201aƒ„†‡\u02c6‰\u02dc³¹¿¼½¾±][a-z]|\ufffd"
)


def too_long(origin: str, advice: str = "Split it, or look for a missing line break.") -> UserError:
    return UserError(f"{origin} has over {MAX_CHARACTERS:,} characters in one record. {advice}")


def too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [v for values in inner for v in values if isinstance(v, dict | list)]):
            return False
    return True


class TextFile:
    """Read in pieces, and as often as wanted. Every line ending becomes a line feed."""

    def __init__(self, path: Path) -> None:
        if path.is_dir():
            raise UserError(f"{path} is a folder. Name a file in it.")
        self.path = path
        with self._explaining():
            self._piped = None if path.is_file() else path.read_bytes()  # a pipe is read once
            with self._stored() as file:
                self.compressed = file.read(2) == b"\x1f\x8b"
        with self.binary() as file:
            self.start: bytes = file.read(4096)

    @contextmanager
    def binary(self) -> Iterator[Any]:
        with self._explaining(), self._stored() as file:
            yield gzip.GzipFile(fileobj=file) if self.compressed else file

    @contextmanager
    def open(self) -> Iterator[IO[str]]:
        with self.binary() as file, io.TextIOWrapper(file, self.encoding) as text:
            try:
                yield text
            except UnicodeError as error:
                raise UserError(
                    f"{self._first_undecodable()} is not {self.description}, as the rest of the "
                    "file is. Mend that line, and save the file as UTF-8."
                ) from error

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

    @property
    def description(self) -> str:
        name = "Windows-1252" if self.encoding == WINDOWS else self.encoding.upper()
        return name.removesuffix("-SIG")

    def announce(self, *findings: str) -> None:
        told = [*findings, self.description, *["gzip"] * self.compressed]
        log.debug("%s: read as %s.", self.path.name, ", ".join(told))

    @cached_property
    def encoding(self) -> str:
        name = json.detect_encoding(self.start)  # by the byte-order mark, or where the zeros are
        if "\0" in self.start.decode(name, "ignore"):
            raise UserError(f"{self.path} is not a text file. Save it as UTF-8 text.")
        if name != "utf-8":
            return name
        with self.binary() as file:
            chunks = iter(lambda: file.read(_CHUNK), b"")
            first = next((chunk for chunk in chunks if not chunk.isascii()), b"")
            try:
                codecs.getincrementaldecoder(name)().decode(first + file.read(4))
            except UnicodeDecodeError:
                self._check_western()
                return WINDOWS
        return name

    def _check_western(self) -> None:
        first = None
        for number, line in self._raw_lines():
            if line.isascii():
                continue
            if line.decode("utf-8", "ignore").encode() == line:
                raise UserError(
                    f"{self._first_undecodable()} is not UTF-8, though line {number} is. "
                    "Mend it, and save the file as UTF-8."
                )
            if _NOT_WESTERN.search(text := line.decode(WINDOWS, "replace")):
                raise UserError(
                    f"{self.path}:{number} is not UTF-8, nor does it look like Windows-1252. "
                    "Save the file as UTF-8."
                )
            first = first or (number, re.findall(r"\w{0,20}[^\x00-\x7f]\w{0,20}", text)[0])
        log.warning(
            "%s is not UTF-8, so it is read as Windows-1252, in which line %d has %r. "
            "If that is wrong, save it as UTF-8.",
            self.path,
            *(first or (1, "")),
        )

    def _first_undecodable(self) -> str:
        if self.start.decode("latin-1").count("\0"):  # in UTF-16, a byte is no line ending
            return f"a part of {self.path}"
        bad = (n for n, line in self._raw_lines() if line.decode(errors="ignore").encode() != line)
        return f"{self.path}:{next(bad, 1)}"

    def _raw_lines(self) -> Iterator[tuple[int, bytes]]:
        with self.binary() as file, io.TextIOWrapper(file, "latin-1") as text:
            for number, line in enumerate(iter(lambda: text.readline(MAX_CHARACTERS), ""), 1):
                yield number, line.encode("latin-1")

    def _stored(self) -> IO[bytes]:
        return self.path.open("rb") if self._piped is None else io.BytesIO(self._piped)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise UserError(f"{self.path} is a damaged gzip file ({error}). Restore it.") from error
        except OSError as error:
            raise UserError(f"cannot read {self.path} ({error.strerror}).") from error
