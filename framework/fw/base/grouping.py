"""Taking many items, or many context managers, together."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, TypeVar

Item = TypeVar("Item")


def groups_of(
    items: Iterable[Item], size_of: Callable[[Item], int], max_size: int, max_count: int
) -> Iterator[list[Item]]:
    """In order. An item over `max_size` is a group of its own."""
    group: list[Item] = []
    total = 0
    for item in items:
        size = size_of(item)
        if group and (total + size > max_size or len(group) == max_count):
            yield group
            group, total = [], 0
        group.append(item)
        total += size
    if group:
        yield group


@contextmanager
def nested(managers: Iterable[AbstractContextManager[Any]]) -> Iterator[None]:
    with ExitStack() as stack:
        for manager in managers:
            stack.enter_context(manager)
        yield
