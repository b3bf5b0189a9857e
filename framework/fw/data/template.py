"""Templates that substitute `{column}`, and nothing more."""

import json
import re

from fw.config import UserError
from fw.config.errors import suggest
from fw.data.readers import Row

# Any other brace is text, so a template can hold JSON or code without escapes.
_COLUMN = re.compile(r"\{(\w(?:[\w .\-/]*\w)?)\}")


def columns_in(template: str) -> list[str]:
    return _COLUMN.findall(template)


def fill(template: str, row: Row) -> str:
    return _COLUMN.sub(lambda match: _cell(row, match[1]), template)


def _cell(row: Row, column: str) -> str:
    if column not in row.cells:
        raise UserError(f'{row.origin} has no column "{column}". {suggest(column, row.cells)}')
    value = row.cells[column]
    if value is None:
        raise UserError(f'{row.origin} has no value for "{column}". Fill it in or remove the row.')
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)
