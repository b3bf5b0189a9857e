"""How large and how deep one record of a user's file may be."""

from typing import Any

from fw.base.errors import UserError

MAX_CHARACTERS = 2**24
"""In one record: a line, a cell, a JSON object, a document, or an experiment file."""
MAX_NESTING = 100


def too_long(origin: str, advice: str = "Split it, or look for a missing line break.") -> UserError:
    return UserError(f"{origin} has over {MAX_CHARACTERS:,} characters in one record. {advice}")


def too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [v for values in inner for v in values if isinstance(v, dict | list)]):
            return False
    return True
