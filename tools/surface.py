"""Writes the reference pages, and the record of fw's public surface that a test holds it to.

python -m tools.surface
"""

import argparse
import importlib
import inspect
import re
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs

from fw.cli.list import arguments_of
from fw.cli.main import BUILT_IN
from fw.config.construct import Call
from fw.config.registry import Component, Kind
from fw.core.logits import TargetLogits
from fw.core.runs.checkpoints import Checkpoint, Checkpoints
from fw.core.runs.logged import Media
from fw.core.runs.run import StageFolder
from fw.core.runtime.randomness import Seeds
from fw.core.runtime.ranks import Ranks
from fw.core.runtime.signals import Signals
from fw.experiment.plan import TopLevel
from fw.models.adapters.routing import Slot
from fw.models.backbone.added_tokens import AddedTokens
from tools.references import (
    api_reference,
    component_reference,
    components,
    entry_points,
    exports,
    is_ours,
    is_public,
)

ROOT = Path(__file__).parents[1]
SURFACE = ROOT / "tests" / "release" / "surface.txt"
REFERENCES = {
    ROOT / "docs" / "reference.md": component_reference,
    ROOT / "docs" / "api.md": api_reference,
}

_HANDED_OUT = (
    AddedTokens,
    Call,
    Checkpoint,
    Checkpoints,
    Component,
    Kind,
    Media,
    Ranks,
    Seeds,
    Signals,
    Slot,
    StageFolder,
    TargetLogits,
)
"""No package exports these, but users reach them through one that is, as in `runtime.ranks`."""
_METHODS = (types.FunctionType, classmethod, staticmethod)


def _members(cls: type) -> dict[str, Any]:
    """Its public methods and attributes, inherited ones included. An attribute has None."""
    members: dict[str, Any] = {}
    for base in reversed([base for base in cls.__mro__ if is_ours(base.__module__)]):
        source = inspect.getsource(base)
        assigned = re.findall(r"\bself\.(\w+)(?=(?:: [^=\n]+|, [\w., ]+)? = )", source)
        members |= dict.fromkeys([*inspect.get_annotations(base), *assigned])
        members |= {key: inspect.getattr_static(cls, key) for key in vars(base)}
    return {
        key: getattr(cls, key) if isinstance(member, _METHODS) else None
        for key, member in sorted(members.items())
        if is_public(key)
    }


def _parameters(name: str, function: Any) -> Iterator[str]:
    """With the position of each that has one."""
    given = [
        each for each in inspect.signature(function).parameters.values() if each.name != "self"
    ]
    for position, each in enumerate(given):
        place = "" if each.kind == each.KEYWORD_ONLY else f"{position}:"
        stars = str(each).partition(each.name)[0]
        optional = "" if each.default is each.empty else "?"
        yield f"{name} {place}{stars}{each.name}{optional}"


def _member_lines(name: str, cls: type) -> Iterator[str]:
    for key, method in _members(cls).items():
        yield f"{name}.{key}"
        if method is not None:
            yield from _parameters(f"{name}.{key}", method)


def _export_lines(name: str, value: Any) -> Iterator[str]:
    yield name
    if inspect.isclass(value):
        yield from _member_lines(name, value)
    is_made = inspect.isclass(value) and not getattr(value, "_is_protocol", False)
    if is_made or inspect.isroutine(value):
        yield from _parameters(name, value)


def surface() -> str:
    """A line for each promise. After a name, ? marks what is optional."""
    lines: list[str] = []
    for package, name, value in exports():
        lines += _export_lines(f"export {package}.{name}", value)
    for cls in _HANDED_OUT:
        lines += _member_lines(f"object {cls.__name__}", cls)
    lines += [f"experiment {field.name}" for field in attrs.fields(TopLevel)]
    for component in components():
        start = f"{component.kind.name} {component.name}"
        lines += [
            start,
            *(f"{start} {key} = {default}" for key, default, _ in arguments_of(component)),
        ]
    commands = {name: f"fw.cli.{name}" for name in BUILT_IN}
    for name, source in (
        commands | {p.name: p.module for p in entry_points("fw.commands")}
    ).items():
        importlib.import_module(source).add_arguments(parser := argparse.ArgumentParser())
        for action in parser._actions[1:]:
            words = action.option_strings or [str(action.metavar)]
            optional = "" if action.required else "?"
            lines += [f"command {name} {word}{optional}" for word in words]
            lines += [f"command {name} {words[0]} {choice}" for choice in action.choices or ()]
    for library in sorted(ROOT.glob("plugins/*/*.libsonnet")):
        block = (
            library.read_text(encoding="utf-8")
            .partition("local defaults = {")[2]
            .partition("\n};")[0]
        )
        lines += [f"library {library.name} {key}" for key in re.findall(r"^  (\w+):", block, re.M)]
    return "\n".join([*lines, ""])


def broken(recorded: str, present: str) -> list[str]:
    """The promises that no longer hold. What was required may become optional."""
    lines = set(present.splitlines())
    lines |= {f"{line.partition(' = ')[0]} = required" for line in lines if " = " in line}
    return [line for line in recorded.splitlines() if not {line, f"{line}?"} & lines]


if __name__ == "__main__":
    if gone := broken(SURFACE.read_text(encoding="utf-8"), surface()):
        raise SystemExit("\n  ".join(["Users rely on these, so they must stay:", *gone]))
    for page, make in REFERENCES.items():
        page.write_text(make(), encoding="utf-8")
    SURFACE.write_text(surface(), encoding="utf-8")
