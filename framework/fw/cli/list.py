"""List the kinds, the components of one kind, or the arguments of one component."""

import argparse
import inspect
import json
from typing import Any

import attrs

from fw.cli import options
from fw.config import Lazy, UserError
from fw.config.registry import Component, registry
from fw.config.signature import REQUIRED, describe, parameters


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kind", nargs="?", metavar="KIND")
    parser.add_argument("name", nargs="?", metavar="NAME")
    options.add_plugins(parser)


def run(arguments: argparse.Namespace) -> None:
    options.load_plugins(arguments)
    if arguments.name:
        _show_component(arguments.kind, arguments.name)
    elif arguments.kind:
        _table([(name, _summary(arguments.kind, name)) for name in registry.names(arguments.kind)])
    else:
        _table([(kind, ", ".join(registry.names(kind))) for kind in registry.kinds()])


def _summary(kind: str, name: str) -> str:
    try:
        return (inspect.getdoc(registry.component(kind, name).factory) or "").split("\n")[0]
    except UserError as clash:
        return str(clash)


def _show_component(kind: str, name: str) -> None:
    component = registry.component(kind, name)
    print(f'{kind} "{name}", provided by {component.provider}\n')
    if description := inspect.getdoc(component.factory):
        print(f"{description}\n")
    rows = arguments_of(component)
    _table([("argument", "default", "takes"), *rows] if rows else [("It takes no arguments.",)])


def arguments_of(component: Component) -> "list[tuple[str, str, str]]":
    """Each one's name, its default, and what it takes."""
    rows = []
    for key, parameter in parameters(
        component.factory, len(component.kind.runtime_arguments)
    ).items():
        default = parameter.default
        shown = "required" if default is REQUIRED else json.dumps(default, default=_plain)
        rows.append((key, shown, describe(parameter.annotation)))
    return rows


def _plain(value: Any) -> Any:
    if isinstance(value, Lazy):
        return value.config if len(value.config) > 1 else value.config["name"]
    return attrs.asdict(value, recurse=False) if attrs.has(type(value)) else str(value)


def _table(rows: "list[tuple[str, ...]]") -> None:
    from tabulate import tabulate

    print(tabulate(rows, tablefmt="plain", disable_numparse=True))
