"""Reading what a component and each of its arguments mean, from its docstrings.

An argument is described under `Args:`, or by a docstring below its field in an attrs class. A
subclass inherits its bases' descriptions.
"""

import functools
import inspect
import re
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

_SECTION = re.compile(r"^Args:\n(?:(?: .*)?(?:\n|$))*", re.MULTILINE)


def description(factory: Callable[..., Any]) -> str:
    """Its docstring, without the arguments."""
    return _SECTION.sub("", inspect.getdoc(factory) or "").strip()


def argument_meanings(factory: Callable[..., Any]) -> dict[str, str]:
    if not inspect.isclass(factory):
        return _from_section(factory.__doc__)
    meanings: dict[str, str] = {}
    for base in reversed(factory.__mro__):
        if base.__module__.partition(".")[0] not in ("builtins", "typing", "torch"):
            constructor = vars(base).get("__init__")
            meanings |= attribute_docstrings(base) | _from_section(vars(base).get("__doc__"))
            meanings |= _from_section(constructor and constructor.__doc__)
    return meanings


def _from_section(docstring: str | None) -> dict[str, str]:
    import griffe

    text = inspect.cleandoc(docstring or "").replace("\nArgs:", "\n\nArgs:")  # griffe needs a gap
    return {
        each.name: " ".join(each.description.split())
        for section in griffe.Docstring(text).parse("google", warnings=False)
        if isinstance(section, griffe.DocstringSectionParameters)
        for each in section.value
    }


@functools.cache
def attribute_docstrings(cls: type) -> dict[str, str]:
    """Those that follow an assignment in the class's body, or one to `self` in its constructor."""
    import griffe

    try:
        module = griffe.visit("source", Path(), textwrap.dedent(inspect.getsource(cls)))
    except (OSError, TypeError, SyntaxError):  # as for a class that was typed into a console
        return {}
    return {
        name: " ".join(member.docstring.value.split())
        for definition in module.classes.values()
        for name, member in definition.members.items()
        if isinstance(member, griffe.Attribute) and "property" not in member.labels
        if member.docstring
    }
