"""Files with a word on each line, and a blank line after each sentence."""

import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from fw.base.text_files import TextFile
from fw.config import UserError
from fw.data.readers.rows import Row

_NOT_A_WORD = re.compile(r"-DOCSTART-|\d+[-.]\d+\t.*\t.*\t.*\t")
"""CoNLL-2003's mark of a document, and CoNLL-U's lines for several words or for none."""


def read_sentences(
    path: Path, word_column: int, tag_column: int | None, encoding: str | None = None
) -> Iterator[Row]:
    """Each has the cells `words` and, given its column, `tags`. Columns count from 0."""
    file = TextFile(path, encoding)
    file.announce("CoNLL")
    first = next((line for line in file.lines() if may_be_word(line)), "")
    separator = "\t" if "\t" in first.strip() else None
    width = len(_cells(first, separator))
    wanted = {"words": word_column} | ({} if tag_column is None else {"tags": tag_column})
    if first and len({n % width for n in wanted.values() if -width <= n < width}) < len(wanted):
        raise UserError(
            f"{path} has {width} columns, as in {first.strip()!r}. Give a word_column and another "
            f"tag_column, from 0 to {width - 1}."
        )
    numbered = enumerate(file.lines(), 1)
    for is_blank, group in groupby(numbered, lambda pair: not pair[1].strip()):
        lines = [] if is_blank else list(group)
        while lines and _is_comment(lines[0][1], separator, width):
            del lines[0]
        table = [(n, _cells(line, separator)) for n, line in lines if not _NOT_A_WORD.match(line)]
        for number, cells in table:
            if len(cells) != width or not all(cells[column] for column in wanted.values()):
                raise UserError(
                    f"{path}:{number} has {sum(map(bool, cells))} columns, and the first word's "
                    f"line has {width}, so words and tags would differ in number. Give every word "
                    "one tag."
                )
        if table:
            columns = {name: [cells[n] for _, cells in table] for name, n in wanted.items()}
            yield Row(columns, f"{path}:{table[0][0]}")


def may_be_word(line: str) -> bool:
    return bool(line.strip()) and not line.startswith("#") and not _NOT_A_WORD.match(line)


def _cells(line: str, separator: str | None) -> list[str]:
    return re.split(separator or " +", line.rstrip(" \t\n") if separator else line.strip(" \t\n"))


def _is_comment(line: str, separator: str | None, width: int) -> bool:
    """A sentence may also begin with a hashtag."""
    cells = _cells(line, separator)
    if cells[0] == "#" and not separator:
        return len(cells) != width or "=" in cells
    is_setting = line.startswith("#") and "=" in line
    return (is_setting or line.startswith("# " if separator else "##")) and len(cells) != width
