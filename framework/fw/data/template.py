"""Templates that substitute `{column}`, and nothing more."""

import json
import re
from typing import Any

from fw.config import UserError
from fw.data.json_rows import Verbatim
from fw.data.rows import Row

# Any other brace is text, so a template can hold JSON or code without escapes.
_COLUMN = re.compile(r"\{(\w(?:[\w .\-/]*\w)?)\}")


def columns_in(template: str) -> list[str]:
    return _COLUMN.findall(template)


def fill(template: str, row: Row) -> str:
    return _COLUMN.sub(lambda match: cell_text(row, match[1]), template)


def cell_text(row: Row, column: str) -> str:
    value = row[column]
    if value is None:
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
