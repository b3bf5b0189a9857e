"""CSV and its kin: which delimiter a file has, and whether its quotes are text."""

import csv
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Literal

import attrs

from fw.base.text_files import MAX_CHARACTERS, TextFile, too_long
from fw.config import UserError
from fw.data.readers.rows import LOOKED_AT, Grid, Record, Row, filled, find_header, matches

Delimiter = Literal[",", ";", "\t", "|"]

_DELIMITERS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
_QUOTED = re.compile(r'"[^"]*(?:""[^"]*)*"')
_RULE = re.compile(r"\s*(:?-{3,}:?)?\s*")
_CONVINCING = 3


@attrs.frozen
class _Dialect:
    file: TextFile
    delimiter: str
    quotes: bool
    spaced: bool = False

    def records(self, strict: bool = True) -> Iterator[Record]:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
        reader = csv.reader(
            self.file.lines(),
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self.quotes else csv.QUOTE_NONE,
            skipinitialspace=self.spaced,
            strict=strict,
        )
        line = 1
        try:
            for cells in reader:
                yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            origin = f"{self.file.path}:{line}"
            if "limit" in str(error):
                raise too_long(origin, "Look for a quote that is never closed.") from error
            raise UserError(
                f"{origin} has unbalanced quotes ({error}). A cell that starts with a double "
                'quote must end with one, and a quote inside it is written "". '
                "If quotes are ordinary text in this file, set quotes: false."
            ) from error

    def head(self) -> list[Record]:
        records: list[Record] = []
        with suppress(UserError):  # it is told when the rows are read
            records.extend(islice(filled(self.records(strict=False)), LOOKED_AT))
        return records


class Delimited:
    def __init__(
        self,
        file: TextFile,
        usual: str,
        columns: Sequence[str] | None,
        wanted: Collection[str],
        quotes: bool | None,
        delimiter: Delimiter | None = None,
    ) -> None:
        """Without a `delimiter`, the `usual` one wins unless another fits better."""
        next(file.lines(), None)

        def header_in(head: Sequence[Record]) -> Record:
            return (0, list(columns)) if columns else find_header(head, wanted)

        def fit(dialect: _Dialect) -> tuple[int, float]:
            line, names = header_in(head := dialect.head())
            alike = [len(cells) == len(names) for at, cells in head if at >= line]
            return matches(names, wanted), (len(names) > 1) * sum(alike) / max(len(alike), 1)

        candidates = [delimiter] if delimiter else dict.fromkeys([usual, *_DELIMITERS])
        dialects = [_Dialect(file, each, quotes is not False) for each in candidates]
        if columns and len(columns) > 1:
            dialects = _without_header(dialects, len(columns))
        dialect = max(dialects, key=fit)
        head = dialect.head()
        header = header_in(head)
        if dialect.delimiter == "|" and any(all(map(_RULE.fullmatch, r[1])) for r in head[:3]):
            raise UserError(f"{file.path} is a Markdown table. Save it as CSV.")
        later = [name for name in header[1][1:] if name.strip()]
        if header[0] and later and all(name.startswith(" ") for name in later):
            dialect = attrs.evolve(dialect, spaced=True)
            header = header_in(dialect.head())
        if quotes is None and dialect.delimiter == "\t":
            dialect = attrs.evolve(dialect, quotes=_uses_quotes(file, header))
            header = header_in(dialect.head())
        self._dialect, name = dialect, _DELIMITERS[dialect.delimiter]
        advice = f"Put cells that contain {name} in double quotes."
        self._grid = Grid.under(header, head, str(file.path), advice)
        file.announce(
            f"a table with {name}{' and spaces' * dialect.spaced} between cells",
            f"the columns {' | '.join(self._grid.names)}",
            *["quotes as text"] * (not dialect.quotes),
        )

    def __iter__(self) -> Iterator[Row]:
        return self._grid.rows(self._dialect.records())


def _without_header(dialects: list[_Dialect], width: int) -> list[_Dialect]:
    """No names tell the delimiter here, and text often has one comma or semicolon to a line."""

    def usual_in(dialect: _Dialect, fits: Callable[[int], bool]) -> bool:
        head = attrs.evolve(dialect, quotes=dialect.delimiter != "\t").head()
        return 2 * sum(fits(len(cells)) for _, cells in head) >= max(len(head), 1)

    if tabs := [d for d in dialects if d.delimiter == "\t" and usual_in(d, lambda n: n > 1)]:
        return tabs
    plausible = [dialect for dialect in dialects if usual_in(dialect, lambda n: n == width)]
    if len(plausible) > 1:
        names = " or by ".join(_DELIMITERS[each.delimiter] for each in plausible)
        raise UserError(
            f"the cells of {dialects[0].file.path} may be parted by {names}. "
            "Set delimiter, or give the file a header."
        )
    return plausible or dialects


def _spans_lines(file: TextFile, header: Record) -> int:
    """The first line of a record with a line break in it, if the whole file reads as quoted."""
    try:
        records = [r for r in filled(_Dialect(file, "\t", True).records()) if r[0] >= header[0]]
    except UserError:
        return 0
    if any(len(cells) != len(header[1]) for _, cells in records):
        return 0
    return next((line for line, cells in records if "\n" in "".join(cells)), 0)


def _uses_quotes(file: TextFile, header: Record) -> bool:
    """Spreadsheets quote the cells of a TSV file, and scripts mostly do not."""
    start, width = header[0], len(header[1])
    stray = certain = bare_comma = left_open = ever_open = False
    quoted: list[tuple[int, str]] = []
    for number, line in enumerate(file.lines(), 1):
        if number < start or not line.strip():
            continue
        cells = line.rstrip("\n").split("\t")
        marked = [cell for cell in cells if '"' in cell] if '"' in line else []
        ragged = len(cells) < width or any(cells[width:]) or (width == 1 and line.count('"') % 2)
        if ragged and (left_open or any(cell.startswith('"') for cell in marked)):
            return True  # only quotes can hold this row together
        left_open = cells[-1].startswith('"') and cells[-1].count('"') % 2 == 1
        ever_open = ever_open or left_open
        stray = stray or not all(map(_QUOTED.fullmatch, marked))
        certain = certain or any('""' in cell for cell in marked)
        certain = certain or (number == (start or 1) and len(marked) == len(cells))
        bare_comma = bare_comma or any("," in cell and '"' not in cell for cell in cells)
        if len(quoted) < LOOKED_AT:
            quoted += [(number, cell) for cell in marked]
    if stray and ever_open and (broken := _spans_lines(file, header)):
        raise UserError(
            f"{file.path}:{broken} opens a quote that a later line closes. Set quotes: true if "
            "that is one cell, or false if those are rows with quotes in their text."
        )
    if stray or certain:
        return not stray
    # Excel also quotes each cell that has a comma, and no other.
    if not quoted or bare_comma or not all("," in cell for _, cell in quoted):
        return False
    if len(quoted) < _CONVINCING:
        raise UserError(
            f"{file.path}:{quoted[0][0]} has {quoted[0][1][:60]}, and its quotes may or may not "
            "belong to the text. Set quotes: false to keep them, or true to take them off."
        )
    return True
