"""Excel workbooks. A cell is read as the sheet shows it."""

import datetime
import re
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

from fw.config import UserError, suggest
from fw.config.errors import summarize
from fw.config.textfiles import TextFile, log
from fw.data.rows import LOOKED_AT, Grid, Record, Row, filled, find_header, matches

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
    return f"{value * (100 if percent else 1):0{width}{grouped[1:2]}.{len(decimals)}f}{percent}"


def _records(sheet: Any, width: int = 0) -> Iterator[Record]:
    sheet.reset_dimensions()  # some programs record them wrongly
    for line, cells in enumerate(sheet.iter_rows(), 1):
        yield line, [*map(_shown, cells), *[""] * (width - len(cells))]


class Spreadsheet:
    def __init__(
        self,
        file: TextFile,
        sheet: str | None,
        columns: Sequence[str] | None,
        wanted: Collection[str],
    ) -> None:
        self._file = file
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
            yield from self._grid.rows(_records(book[self._sheet], len(self._grid.names)))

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
