"""Templates that substitute `{column}`, and nothing more."""

import json
import math
import re
from typing import Any

from fw.config import UserError
from fw.data.readers.json_rows import Verbatim
from fw.data.readers.rows import Row

_BRACED = re.compile(r"\{([^{}]+)\}")
# Other braces are text unless a column has that name, so a template can hold JSON or code.
_NAME = re.compile(r'(?=.*\w)(?!\s)[^"!:;,=+*<>|\\^\n\t]+(?<!\s)')


def columns_in(template: str) -> list[str]:
    return list(filter(_NAME.fullmatch, _BRACED.findall(template)))


def fill(template: str, row: Row) -> str:
    def substitute(match: re.Match[str]) -> str:
        is_column = _NAME.fullmatch(match[1]) or match[1] in list(row.cells)
        return cell_text(row, match[1]) if is_column else match[0]

    return _BRACED.sub(substitute, template)


def cell_text(row: Row, column: str) -> str:
    value = row[column]
    if value is None or (isinstance(value, float) and math.isnan(value)):
        raise UserError(f'{row.origin} has no value for "{column}". Fill it in or remove the row.')
    return _json(value) if isinstance(value, bool | list | dict) else str(value)


def _json(value: Any) -> str:
    """As `json.dumps`, which would write 1.50 as 1.5."""
    if isinstance(value, list):
        return f"[{', '.join(map(_json, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{_json(key)}: {_json(each)}' for key, each in value.items())}}}"
    if isinstance(value, Verbatim):
        return str(value)
    return json.dumps(value, ensure_ascii=False, default=str)
