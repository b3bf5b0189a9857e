"""The texts of a data set: in memory if they are few, and otherwise in the cache of tokens."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Generic

from fw.core import Example, Model
from fw.data.datasets import notes, token_cache
from fw.data.datasets.token_cache import Item
from fw.data.disk_cache import cache_key


class Source(Generic[Item]):
    """The first items are read at once, so that a mistake shows before a model is loaded."""

    def __init__(
        self, read: Callable[[], Iterable[Item]], files: Sequence[Path], settings: Any
    ) -> None:
        """`files` and `settings`, which is JSON, stand for the items and how they are encoded."""
        self._read, self._settings = read, settings
        self._files = files if all(map(Path.is_file, files)) else []  # not for a pipe
        self._told: set[str] = set()
        self.first: list[Item] = []
        self.is_large = self._is_cached() or self._read_first()

    @property
    def is_empty(self) -> bool:
        return not (self.is_large or self.first)

    def examples(
        self, model: Model, encode: Callable[[Iterable[list[Item]]], Iterable[Example]]
    ) -> Sequence[Example]:
        """`encode` gets the items in groups."""
        if not self.is_large:
            return list(encode([self.first]))

        def make() -> Iterable[Example]:
            return encode(token_cache.in_groups(self._read()))

        return token_cache.load_or_make(model, make, self._key(), self._files, self._told)

    def _read_first(self) -> bool:
        """Returns whether there is too much to keep in memory."""
        size = 0
        try:
            with notes.collecting() as collected:
                for item in self._read():
                    self.first.append(item)
                    size += token_cache.size_of(item)
                    too_many = len(self.first) > token_cache.IN_MEMORY
                    if too_many or size > token_cache.IN_MEMORY_CHARACTERS:
                        return True
        finally:
            notes.tell(collected, self._told)
        return False

    def _is_cached(self) -> bool:
        """Then not even the first items are read: telling a file's dialect takes a whole pass."""
        size = sum(file.stat().st_size for file in self._files)
        return size > token_cache.IN_MEMORY_CHARACTERS and token_cache.has_entry(self._key())

    def _key(self) -> str:
        if self._files:
            return token_cache.content_key(self._files, self._settings)
        digest = hashlib.sha256()
        with notes.collecting():
            for item in self._read():
                digest.update(cache_key(item).encode())
        return token_cache.content_key([], [digest.hexdigest(), self._settings])
