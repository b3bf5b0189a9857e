"""The source files behind a component that is not fw's own."""

import ast
import functools
import hashlib
import importlib.util
import inspect
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

_LIBRARIES = {"fw", "torch", "transformers", *sys.stdlib_module_names} - {"__main__"}
"""A run records their versions, which stand for their code."""

_as_imported: dict[Path, bytes] = {}


def is_outside(module: str) -> bool:
    return module.partition(".")[0] not in _LIBRARIES


def file_of(module: str) -> Path | None:
    """Found without importing it."""
    if file := getattr(sys.modules.get(module), "__file__", None):
        return Path(file) if file.endswith(".py") and Path(file).is_file() else None
    top, *rest = module.split(".")
    with suppress(ImportError, ValueError):
        if not (spec := importlib.util.find_spec(top)):
            return None
        if not rest:
            return Path(spec.origin) if spec.origin and spec.origin.endswith(".py") else None
        for folder in spec.submodule_search_locations or ():
            base = Path(folder, *rest)
            for path in (base.with_suffix(".py"), base / "__init__.py"):
                if path.is_file():
                    return path
    return None


def remember(module: str) -> None:
    """Its file may be edited while this process still runs the code that it imported."""
    if is_outside(module) and (file := file_of(module)):
        _as_imported[file] = file.read_bytes()


def read(file: Path) -> bytes:
    return _as_imported[file] if file in _as_imported else file.read_bytes()


def is_installed(file: Path) -> bool:
    folders = (sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    in_packages = {"site-packages", "dist-packages"} & set(file.parts)
    return bool(in_packages) or any(file.is_relative_to(folder) for folder in folders)


def files_behind(*modules: str) -> dict[str, Path]:
    """By module: these, and what they import from their own package or from the user's files.

    `sys.modules` lacks what a function has yet to import, and `modulefinder` goes through every
    library and fails on a namespace package.
    """
    found: dict[str, Path] = {}
    waiting = [(module, True) for module in modules]
    while waiting:
        module, is_related = waiting.pop()
        if module in found or not is_outside(module) or not (file := file_of(module)):
            continue
        if is_related or not is_installed(file):
            found[module] = file
            package = module if file.name == "__init__.py" else module.rpartition(".")[0]
            for name in _imports(read(file), package):
                waiting.append((name, name.partition(".")[0] == module.partition(".")[0]))
    return dict(sorted(found.items()))


@functools.lru_cache(1024)
def _imports(source: bytes, package: str) -> list[str]:
    """Also those inside functions. What follows `from x import` may or may not be a module."""
    names = []
    with suppress(SyntaxError, ImportError):  # it was edited since, or cannot have run
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                names += [base, *(f"{base}.{alias.name}" for alias in node.names)]
    return names


def modules_of(factory: Callable[..., Any]) -> list[str]:
    """Its own, and those of its base classes."""
    owners = factory.__mro__ if isinstance(factory, type) else [factory]
    return list(dict.fromkeys(owner.__module__ for owner in owners))


def sha256_of(factory: Callable[..., Any]) -> str:
    """Of its file or, where it has none, as in a notebook, of its functions."""
    if file := file_of(factory.__module__):
        return hashlib.sha256(read(file)).hexdigest()
    members = vars(factory).values() if isinstance(factory, type) else [factory]
    functions = [member for member in members if inspect.isfunction(member)]
    parts = [part for function in functions for part in _instructions(function.__code__)]
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _instructions(code: Any) -> Iterator[Any]:
    yield code.co_code, code.co_names
    for constant in code.co_consts:
        if inspect.iscode(constant):
            yield from _instructions(constant)
        else:  # a set's order changes from one process to the next
            yield sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant


def distribution_of(module: str) -> tuple[str, str] | tuple[None, None]:
    """The name and the version of the installed distribution that has it."""
    names = _distributions().get(module.partition(".")[0])
    return (names[0], metadata.version(names[0])) if names else (None, None)


_distributions = functools.cache(metadata.packages_distributions)
