"""Excel workbooks. A cell is read as the sheet shows it."""

import datetime
import decimal
import re
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any
from xml.etree.ElementTree import iterparse

from fw.base.errors import summarize
from fw.base.text_files import TextFile, log
from fw.config import UserError, suggest
from fw.data.readers.rows import LOOKED_AT, Grid, Record, Row, filled, find_header, folded, matches

Place = tuple[int, int]
"""A cell's line and column, both from 1."""

_NUMBER_FORMAT = re.compile(r"(#,##)?(0+)(?:\.(0+))?(%?)")


def _shown(cell: Any) -> str:
    from openpyxl.utils.escape import unescape

    value = cell.value
    if value is None or isinstance(value, str):
        return re.sub(r"\r\n?", "\n", unescape(value or ""))
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if not isinstance(value, int | float):
        return str(value)
    if not (form := _NUMBER_FORMAT.fullmatch(cell.number_format)):
        return f"{value:.15g}" if isinstance(value, float) else str(value)
    grouped, whole, decimals, percent = form.groups("")
    width = len(whole) + len(decimals) + bool(decimals)
    with decimal.localcontext(rounding=decimal.ROUND_HALF_UP):  # Python would round to even
        size = abs(decimal.Decimal(f"{value:.15g}")) * (100 if percent else 1)
        digits = f"{size:0{width}{grouped[1:2]}.{len(decimals)}f}"
    return f"{'-' * (value < 0 and bool(digits.strip('0.,')))}{digits}{percent}"


def _records(sheet: Any, width: int = 0) -> Iterator[Record]:
    sheet.reset_dimensions()  # some programs record them wrongly
    for line, cells in enumerate(sheet.iter_rows(), 1):
        yield line, [*map(_shown, cells), *[""] * (width - len(cells))]


def _seemingly_empty(sheet: Any) -> tuple[dict[Place, int], list[Place]]:
    """Cells merged into one above, with its line; and formulas that were never calculated.

    openpyxl shows both as empty unless it loads the whole workbook.
    """
    from openpyxl.utils import coordinate_to_tuple, range_boundaries

    merged, formulas = {}, []
    with sheet._get_source() as source:
        for _, element in iterparse(source):
            tag = element.tag.rpartition("}")[2]
            if tag == "mergeCell":
                column, top, _, bottom = range_boundaries(element.get("ref"))
                merged.update({(line, column): top for line in range(top + 1, bottom + 1)})
            elif tag == "c" and element.find("{*}f") is not None and element.get("r"):
                if not element.findtext("{*}v") and element.get("t") != "str":
                    formulas.append(coordinate_to_tuple(element.get("r")))
            elif tag == "row":
                element.clear()
    return merged, formulas


def _filled_down(records: Iterator[Record], merged: dict[Place, int]) -> Iterator[Record]:
    tops: dict[int, list[str]] = {line: [] for line in merged.values()}
    for line, cells in filled(records):
        if line in tops:
            tops[line] = cells
        for column in range(len(cells)):
            if above := tops.get(merged.get((line, column + 1), 0), [])[column : column + 1]:
                cells[column] = above[0]
        yield line, cells


class Spreadsheet:
    def __init__(
        self,
        file: TextFile,
        sheet: str | None,
        columns: Sequence[str] | None,
        wanted: Collection[str],
    ) -> None:
        self._file, self._wanted = file, {*map(folded, wanted)}
        with self._workbook() as book:
            heads = {
                each.title: head
                for each in book.worksheets
                if (head := list(islice(filled(_records(each)), LOOKED_AT)))
            }
        if not heads:
            raise UserError(f"{file.path} has no rows.")
        fits = {name: matches(find_header(head, wanted)[1], wanted) for name, head in heads.items()}
        likely = [sheet] if sheet else [name for name in fits if fits[name] == max(fits.values())]
        if len(likely) > 1 or likely[0] not in heads:
            problem = f"name one of the sheets of {file.path}. {suggest(sheet or '', heads)}"
            raise UserError(problem, ".sheet")
        self._sheet, head = likely[0], heads[likely[0]]
        header = (0, list(columns)) if columns else find_header(head, wanted)
        self._grid = Grid.under(header, head, str(file.path), "Give each column a name.")
        names = " | ".join(self._grid.names)
        log.debug('%s: read as the sheet "%s", the columns %s.', file.path.name, self._sheet, names)

    def __iter__(self) -> Iterator[Row]:
        with self._workbook() as book:
            sheet, names = book[self._sheet], self._grid.names
            merged, formulas = _seemingly_empty(sheet)
            for line, column in formulas:
                name = "".join(names[column - 1 : column])
                if line > self._grid.header_line and folded(name) in (
                    self._wanted or map(folded, names)
                ):
                    raise UserError(
                        f'{self._file.path}:{line} has a formula for "{name}" that was never '
                        "calculated. Open the workbook in a spreadsheet program, and save it."
                    )
            yield from self._grid.rows(_filled_down(_records(sheet, len(names)), merged))

    @contextmanager
    def _workbook(self) -> Iterator[Any]:
        import openpyxl

        with self._file.binary() as stream:
            try:
                with warnings.catch_warnings(action="ignore"):  # of styles that it does not know
                    book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
                yield book
            except UserError:
                raise
            except Exception as error:  # the zip and XML parsers share no error class
                raise UserError(
                    f"cannot read {self._file.path} as an Excel workbook ({summarize(error)})\n"
                    "If it is an archive, unpack it. Otherwise save it as .xlsx or CSV."
                ) from error
