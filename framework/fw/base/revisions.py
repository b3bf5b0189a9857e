"""Which tokenizers a model was built with, so that a rebuild gets the very same ones."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

Pins = dict[str, list[str]]
"""By a tokenizer's name: its commit on the hub or, for a folder, hashes of its content."""

_scope: ContextVar[tuple[Pins, Pins, Mapping[str, str]]] = ContextVar("pins")


@contextmanager
def pinning(required: Pins, copies: Mapping[str, str] | None = None) -> Iterator[Pins]:
    """Yields the pins of the tokenizers that are loaded inside. `copies` are by their folders."""
    found: Pins = {}
    token = _scope.set((required, found, copies or {}))
    try:
        yield found
    finally:
        _scope.reset(token)


def required(name: str) -> list[str]:
    return _scope.get(({}, {}, {}))[0].get(name, [])


def note(name: str, pin: str) -> None:
    _scope.get(({}, {}, {}))[1].setdefault(name, []).append(pin)


def kept(name: str) -> str:
    """Where a folder's config and tokenizer are read: the checkpoint's copy, if it has one."""
    return _scope.get(({}, {}, {}))[2].get(name, name)


def is_copy(name: str) -> bool:
    """Whether it stands in for a folder that is gone, and so has no weights."""
    return name in _scope.get(({}, {}, {}))[2].values()
