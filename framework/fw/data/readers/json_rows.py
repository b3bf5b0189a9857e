"""JSON rows, one at a time: a list of objects, or objects that follow each other."""

import json
import re
from collections.abc import Collection, Iterator
from typing import IO, Any

from fw.base.text_files import MAX_CHARACTERS, MAX_NESTING, TextFile, too_deep, too_long
from fw.config import UserError
from fw.data.readers.rows import Row

_CHUNK = 2**16
_SPACE = re.compile(r"[ \t\n\ufeff]*")
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


class Verbatim(float):
    """A number that prints as the file wrote it: 1.50 must not reach the model as 1.5."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(pairs)) < len(pairs):
        names = [name for name, _ in pairs]
        raise ValueError(f'it has the key "{max(names, key=names.count)}" twice')
    return result


_DECODER = json.JSONDecoder(
    parse_float=Verbatim, parse_constant=Verbatim, object_pairs_hook=_object
)


class _Scanner:
    def __init__(self, stream: IO[str], path: str) -> None:
        self._stream, self._path = stream, path
        self._text, self._at, self._line = "", 0, 1

    @property
    def origin(self) -> str:
        return f"{self._path}:{self._line}"

    def peek(self) -> str:
        """The next character that is no space, or nothing at the end."""
        while True:
            self._move(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def skip(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def row(self, suffix: str = "") -> Row:
        if not (first := self.peek()):
            raise UserError(f"{self.origin}: the file ends inside its list. Is it cut off?")
        origin = self.origin + suffix
        if first != "{":
            raise UserError(f'{origin} is not an object. Write each row as {{"column": "text"}}.')
        try:
            value, end = self._decode(origin)
            text = self._text[self._at : end]
            if text.count("{") + text.count("[") > MAX_NESTING and too_deep(value):
                raise RecursionError
            if _SURROGATE.search(text):
                json.dumps(value, ensure_ascii=False).encode()
        except RecursionError as error:
            problem = f"{origin} is nested over {MAX_NESTING} levels deep. Flatten it."
            raise UserError(problem) from error
        except UnicodeEncodeError as error:
            raise UserError(f"{origin} has half of a \\ud800 pair. Mend or remove it.") from error
        except UnicodeError:
            raise
        except ValueError as error:
            raise UserError(f"{origin} cannot be read: {error}.") from error
        self._move(end)
        return Row(value, origin)

    def _decode(self, origin: str) -> tuple[Any, int]:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if cut and len(self._text) - self._at > MAX_CHARACTERS:
                    raise too_long(origin) from error
                if cut and self._read_more():
                    continue
                line = self._line + self._text.count("\n", self._at, error.pos)
                raise UserError(
                    f"{origin} is not valid JSON ({error.msg.removesuffix(' at')}, on line {line})."
                ) from error
            if end - self._at > MAX_CHARACTERS:
                raise too_long(origin)
            return value, end

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        if more := self._stream.read(max(_CHUNK, len(self._text) - self._at)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)


class JsonRows:
    def __init__(self, file: TextFile, wanted: Collection[str] = ()) -> None:
        self._file, self._wanted = file, wanted
        with file.open() as stream:
            file.announce("a JSON list" if _Scanner(stream, "").peek() == "[" else "JSON Lines")

    def __iter__(self) -> Iterator[Row]:
        with self._file.open() as stream:
            scanner, number = _Scanner(stream, str(self._file.path)), 0
            if not scanner.skip("["):
                while scanner.peek():
                    row, number = scanner.row(), number + 1
                    if number == 1 and not scanner.peek():
                        self._refuse_columns(row)
                    yield row
                return
            while not scanner.skip("]"):
                if number and not scanner.skip(",") and scanner.peek():
                    raise UserError(f"{scanner.origin} is not valid JSON: a comma is missing.")
                number += 1
                yield scanner.row(f", row {number}")
            if scanner.peek():
                raise UserError(f"{scanner.origin} goes on after the list. Make it one list.")

    def _refuse_columns(self, only_row: Row) -> None:
        """pandas saves a table as one object of columns, which would read as a single row."""
        cells = [only_row.cells.get(name) for name in self._wanted]
        sizes = {len(cell) if isinstance(cell, list | dict) else 0 for cell in cells}
        if len(sizes) == 1 and max(sizes) > 1:
            raise UserError(
                f"{self._file.path} holds one object of columns, and not an object for each row. "
                "In pandas, save it with orient='records'. If it is one row, put it in [ ]."
            )
