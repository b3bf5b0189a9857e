"""Reading what a component and each of its arguments mean, from its docstrings.

An argument is described under `Args:`, or by a docstring below its field in an attrs class. A
subclass inherits its bases' descriptions.
"""

import ast
import functools
import inspect
import re
import textwrap
from collections.abc import Callable
from itertools import pairwise
from typing import Any

_SECTION = re.compile(r"^Args:\n((?:(?: .*)?(?:\n|$))*)", re.MULTILINE)
_ENTRY = re.compile(r"^(\w+)(?: \(.*?\))?: (.*(?:\n .*)*)", re.MULTILINE)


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
    section = _SECTION.search(inspect.cleandoc(docstring or ""))
    entries = _ENTRY.findall(textwrap.dedent(section[1])) if section else []
    return {name: " ".join(text.split()) for name, text in entries}


@functools.cache
def attribute_docstrings(cls: type) -> dict[str, str]:
    """Those that follow an assignment in the class's body, or one to `self` in its constructor."""
    try:
        [definition] = ast.parse(textwrap.dedent(inspect.getsource(cls))).body
    except (OSError, TypeError, SyntaxError):  # as for a class that was typed into a console
        return {}
    body = definition.body if isinstance(definition, ast.ClassDef) else []
    constructors = [n for n in body if isinstance(n, ast.FunctionDef) and n.name == "__init__"]
    found = {}
    for statements in (body, *(each.body for each in constructors)):
        for statement, following in pairwise(statements):
            match statement, following:
                case (
                    ast.AnnAssign(target=target) | ast.Assign(targets=[target]),
                    ast.Expr(value=ast.Constant(value=str(text))),
                ):
                    found[ast.unparse(target).removeprefix("self.")] = " ".join(text.split())
    return found
