"""Which tokenizers a model was built with, so that a rebuild gets the very same ones."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Pins = dict[str, list[str]]
"""By a tokenizer's name: its commit on the hub or, for a folder, hashes of its content."""

_scope: ContextVar[tuple[Pins, Pins]] = ContextVar("pins")


@contextmanager
def pinning(required: Pins) -> Iterator[Pins]:
    """Yields the pins of the tokenizers that are loaded inside."""
    found: Pins = {}
    token = _scope.set((required, found))
    try:
        yield found
    finally:
        _scope.reset(token)


def required(name: str) -> list[str]:
    return _scope.get(({}, {}))[0].get(name, [])


def note(name: str, pin: str) -> None:
    _scope.get(({}, {}))[1].setdefault(name, []).append(pin)
