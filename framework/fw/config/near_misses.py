"""Noticing an optional member that is misspelt, and so would never be used."""

import difflib
import inspect
import logging
from collections.abc import Sequence

log = logging.getLogger(__name__)

_LIBRARIES = ("fw", "torch", "typing", "builtins")
_SIMILARITY = 0.82

_checked: set[type] = set()


def warn_of_near_misses(component: type, abilities: Sequence[type]) -> None:
    """Once for each class. `abilities` are the classes that declare its optional members."""
    if component in _checked or not log.isEnabledFor(logging.WARNING):
        return
    _checked.add(component)
    optional = {
        name
        for ability in abilities
        for name in [*vars(ability), *inspect.get_annotations(ability)]
    }
    defined: set[str] = set()
    inherited: set[str] = set()
    for base in component.__mro__:
        if base.__module__.partition(".")[0] in _LIBRARIES:
            inherited.update(vars(base))
        else:  # without the fields of a slotted class, which are its arguments
            defined.update(n for n, v in vars(base).items() if not inspect.ismemberdescriptor(v))
    unused = [name for name in optional - defined if not name.startswith("_")]
    for name in sorted(defined - optional - inherited):
        if name.startswith("_"):
            continue
        if nearest := difflib.get_close_matches(name, unused, n=1, cutoff=_SIMILARITY):
            log.warning(
                '%s has "%s", which fw does not use. Did you mean "%s"?',
                component.__qualname__,
                name,
                nearest[0],
            )
