"""Lists and dicts in a cell of text, as JSON has them or as pandas writes them."""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any

from fw.config import UserError
from fw.data.readers.json_rows import decode
from fw.data.readers.rows import Row

_TOKEN = re.compile(
    r"""'[^'\\]*(?:\\.[^'\\]*)*'|"[^"\\]*(?:\\.[^"\\]*)*"|dtype=[^)]*|shape=\([^)]*\)"""
    r"|(?:array|list|np\.\w+)\(|[\w.+<>-]+|[^\s,]"
)
_WORDS = {"True": "true", "False": "false", "np.True_": "true", "np.False_": "false"}
_WORDS |= dict.fromkeys(["None", "nan", "<NA>", "NaT"], "null")
_CUT = '"\\u002e.."'
"""For the dots of numpy. No text is written so."""


def spelled(cell: Any, where: str) -> Any:
    """The list or the dict that a text spells. Any other cell is returned as it is."""
    if not (isinstance(cell, str) and (text := cell.strip())[:1] + text[-1:] in ("[]", "{}")):
        return cell
    for translate in (str, _from_python):
        with suppress(ValueError, SyntaxError, IndexError):
            value, end = decode(source := translate(text), 0, where)
            if f",{_CUT}," in source:
                raise UserError(f'{where} has lost items to "...". Save it as Parquet or JSON.')
            if end == len(source):
                return value
    return cell


def parsed_cell(row: Row, column: str) -> Any:
    """The cell. In a file of texts, such as CSV, one that spells a list or a dict becomes that."""
    return row[column] if row.separator is None else spelled(row[column], row.origin)


def _from_python(text: str) -> str:
    """As JSON. `ast.literal_eval` would join the items of an array, which have no commas."""
    parts, closers = [""], []
    for token in _TOKEN.findall(text):
        part = _WORDS.get(token, token)
        if token[-1] == "(":  # a tuple, or a call such as array( that wraps a value
            part = "[" if token == "(" else ""
            closers.append(part and "]")
        elif token == ")":
            part = closers.pop()
        elif token[0] in "'\"":
            with warnings.catch_warnings(action="ignore"):  # of escapes such as \d
                part = json.dumps(ast.literal_eval(token))
        elif token == "...":
            part = _CUT
        elif token[0].isdigit() or token[0] == "-":
            part = re.sub(r"\.(?!\d)", ".0", token)
        if part and not token.startswith(("dtype=", "shape=")):
            is_next_item = parts[-1] not in ("", "[", "{", ":") and part not in ("]", "}", ":")
            parts += [",", part] if is_next_item else [part]
    return "".join(parts)
