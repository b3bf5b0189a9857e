"""Choosing parameters and modules by name."""

import difflib
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from fw.base.errors import UserError


def select(
    names: Iterable[str], patterns: Sequence[str], what: str = "parameter", optional: bool = False
) -> list[str]:
    """The names that match, in their own order.

    A pattern is a glob that matches a run of whole dotted parts anywhere in a name, so
    `bias`, `h.0` and `ln_*` all work. One that starts with `!` takes its matches out again.
    Unless `optional`, each must match something.
    """
    names = list(names)
    chosen = set(names) if patterns and patterns[0].startswith("!") else set()
    for pattern in patterns:
        glob = pattern.removeprefix("!")
        found = {name for name in names if fnmatchcase(f".{name}.", f"*.{glob}.*")}
        if not found and not optional:
            raise UserError(f'the pattern "{pattern}" matches no {what}. {_hint(glob, names)}')
        chosen = chosen - found if pattern.startswith("!") else chosen | found
    if not chosen and not optional:
        raise UserError(f"the patterns {list(patterns)} leave no {what}.")
    return [name for name in names if name in chosen]


def _hint(glob: str, names: list[str]) -> str:
    parts = sorted({part for name in names for part in name.split(".") if not part.isdigit()})
    nearest = difflib.get_close_matches(glob.strip("*."), parts + names, n=1)
    guess = f'Did you mean "{nearest[0]}"? ' if nearest else ""
    sample = names[len(names) // 2] if names else "(none)"
    return f"{guess}Names look like {sample}, with the parts: {', '.join(parts[:40])}."
