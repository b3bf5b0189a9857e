"""One table for the terminal, Markdown, LaTeX and CSV. In each, a user's text stays text."""

import csv
import io
import re
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rich.cells import cell_len
from tabulate import tabulate

from fw.report.comparison import Comparison, Difference
from fw.report.tables import Score, Table

MARK = "Written by fw report"
_CSV_START = "run,seeds,status"
_DIFFERENCE_COLUMNS = (
    "difference",
    "seeds low",
    "seeds high",
    "examples low",
    "examples high",
    "seeds",
)
_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # after \\, these are arguments
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
}


def is_report(file: Path) -> bool:
    if not file.is_file():
        return False
    with file.open(encoding="utf-8", errors="replace") as text:
        start = text.read(100)
    return MARK in start or start.startswith(_CSV_START)


def _visible(text: str) -> str:
    """A line break or a control character is spelt out."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _cells(table: Table, escape: Callable[[str], str] = str) -> list[list[str]]:
    return [[escape(_visible(str(cell))) for cell in row] for row in [table.header, *table.rows]]


def _tabulated(cells: Sequence[Sequence[str]], style: str, **options: Any) -> str:
    header, *rows = cells
    return str(tabulate(rows, header, style, disable_numparse=True, **options))


def terminal(table: Table, comparison: Comparison | None = None) -> str:
    if comparison is None:
        return _in_blocks(table)
    return f"{_in_blocks(table)}\n\n{_visible(comparison.title)}\n{_in_blocks(comparison.table())}"


def plain(table: Table) -> str:
    """With each row on one line, however wide."""
    return _tabulated(_cells(table), "plain")


def _in_blocks(table: Table) -> str:
    """Columns that do not fit go on below, after the runs' names again."""

    def text(columns: Sequence[Sequence[str]]) -> str:
        return str(tabulate(zip(*columns, strict=True), tablefmt="plain", disable_numparse=True))

    names, *columns = zip(*_cells(table), strict=True)
    blocks, room = [[names]], shutil.get_terminal_size((120, 0)).columns
    for column in columns:
        width = max(map(cell_len, text([*blocks[-1], column]).splitlines()))
        if width > room and len(blocks[-1]) > 1:
            blocks.append([names])
        blocks[-1].append(column)
    return "\n\n".join(map(text, blocks))


def markdown(table: Table, comparison: Comparison | None = None) -> str:
    def escape(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", text)

    scores = _tabulated(_cells(table, escape), "github")
    parts = [f"<!-- {MARK} -->", scores, *_differences(comparison, escape, "github")]
    return "\n\n".join(parts) + "\n"


def latex(table: Table, comparison: Comparison | None = None) -> str:
    def escape(text: str) -> str:
        return text.translate(str.maketrans(_LATEX))

    sides = ["right" if isinstance(cell, Score) else "left" for cell in table.rows[0]]
    scores = _tabulated(_cells(table, escape), "latex_raw", colalign=sides)
    parts = [f"% {MARK}\n{scores}", *_differences(comparison, escape, "latex_raw")]
    return "\n\n".join(parts) + "\n"


def _differences(
    comparison: Comparison | None, escape: Callable[[str], str], style: str
) -> list[str]:
    if comparison is None:
        return []
    title = escape(_visible(comparison.title))
    return [f"{title}:", _tabulated(_cells(comparison.table(), escape), style)]


def comma_separated(table: Table, comparison: Comparison | None = None) -> str:
    """A score is three columns of plain numbers. Text that a spreadsheet would run gets a '."""

    def text(cell: str) -> str:
        is_formula = re.match(r"\s*[=+@-]", cell) and not re.fullmatch(r"-[\d.]+(e-?\d+)?", cell)
        return f"'{cell}" if is_formula else cell

    def spread(cell: str | Score) -> list[object]:
        return [*cell.numbers(), len(cell.values)] if isinstance(cell, Score) else [text(cell)]

    header = [
        text(name + suffix)
        for name, cell in zip(table.header, table.rows[0], strict=True)
        for suffix in (["", " deviation", " n"] if isinstance(cell, Score) else [""])
    ]
    output = io.StringIO()
    rows = [[part for cell in row for part in spread(cell)] for row in table.rows]
    if comparison:
        for name, cell in zip(table.header, table.rows[0], strict=True):
            if not isinstance(cell, Score):
                continue
            header += [text(f"{name} {suffix}") for suffix in _DIFFERENCE_COLUMNS]
            for cells, row in zip(rows, table.rows, strict=True):
                cells += _difference_cells(comparison.differences.get((str(row[0]), name)))
    csv.writer(output).writerows([header, *rows])
    return output.getvalue()


def _difference_cells(difference: Difference | None) -> list[object]:
    if difference is None:
        return [None] * len(_DIFFERENCE_COLUMNS)
    intervals = difference.over_seeds, difference.over_examples
    ends = [end for interval in intervals for end in interval or (None, None)]
    return [difference.value, *ends, difference.seeds]
