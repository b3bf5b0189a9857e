"""Large data sets, tokenised once and then read from memory-mapped files."""

import logging
import mmap
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, islice, pairwise
from pathlib import Path
from typing import Any, Generic, TypeVar

import attrs
import filelock

from fw.base.paths import file_sha256
from fw.config import UserError, cache_folder
from fw.core import Example, Model, TextFormat
from fw.core.runs import storage
from fw.data.datasets.summary import Summary, summarize
from fw.data.disk_cache import cache_key

log = logging.getLogger(__name__)

Item = TypeVar("Item")

IN_MEMORY = 10_000
"""Up to this many rows or documents, a data set is simply a list."""

_VERSION = 1
"""Raise it when the layout changes, or the examples that a file gives."""
_FILES = ("records", "ends")
_AT_ONCE = 1000


def _pack(example: Example) -> bytes:
    ids = [example.prompt, example.target, example.uncut_prompt or ()]
    texts = [example.prompt_text, example.target_text, example.domain or ""]
    parts = [*(array("i", each).tobytes() for each in ids), *(each.encode() for each in texts)]
    return array("i", [example.cut, *map(len, parts)]).tobytes() + b"".join(parts)


def _unpack(record: bytes) -> Example:
    cut, *sizes = array("i", record[:28])
    parts = [record[a:b] for a, b in pairwise(accumulate(sizes, initial=28))]
    prompt, target, uncut = (tuple(array("i", each)) for each in parts[:3])
    prompt_text, target_text, domain = (each.decode() for each in parts[3:])
    return Example(
        prompt,
        target,
        prompt_text,
        target_text,
        cut=cut,
        uncut_prompt=uncut or None,
        domain=domain or None,
    )


class Stored(Sequence[Example]):
    def __init__(self, folder: Path) -> None:
        manifest = storage.read_json(folder / "manifest.json")
        if any(file_sha256(folder / name) != manifest["files"][name] for name in _FILES):
            raise ValueError(f"{folder} is damaged")
        self.summary = Summary(**manifest["summary"])
        self.summary.unwritable = Counter(self.summary.unwritable)
        self._records, ends = (_mapped(folder / name) for name in _FILES)
        self._ends = memoryview(ends).cast("q")

    def __len__(self) -> int:
        return self.summary.examples

    def __getitem__(self, index: Any) -> Any:
        rows = range(len(self))[index]
        if isinstance(rows, range):
            return [self[row] for row in rows]
        return _unpack(self._records[self._ends[rows] : self._ends[rows + 1]])


def _mapped(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _write(folder: Path, examples: Iterable[Example], model: Model) -> None:
    with storage.atomic_folder(folder) as partial:
        with (partial / "records").open("wb") as records, (partial / "ends").open("wb") as ends:

            def written() -> Iterator[Example]:
                ends.write(array("q", [end := 0]))
                for example in examples:
                    end += records.write(_pack(example))
                    ends.write(array("q", [end]))
                    yield example

            summary = summarize(written(), model)
        manifest = {
            "summary": attrs.asdict(summary, recurse=False),
            "files": {name: file_sha256(partial / name) for name in _FILES},
        }
        storage.write_json(partial / "manifest.json", manifest)


def _tokenizer_identity(text: TextFormat) -> list[Any] | None:
    """All that decides a text's tokens, if that can be told."""
    backend = getattr(text.tokenizer, "backend_tokenizer", None)
    if type(text) is not TextFormat or backend is None:
        return None
    probe = text.encode_prompts(["", "a"])  # also resets the backend's padding and truncation
    return [backend.to_str(), probe, text.end, text.joined, text.max_length, text.prompt_prefix]


class Source(Generic[Item]):
    """Rows or documents. The first are read at once, so that a mistake shows early."""

    def __init__(self, read: Callable[[], Iterable[Item]], content: Callable[[], Any]) -> None:
        """`content` gives JSON that stands for all the items, and for how they are encoded."""
        self._read, self._content = read, content
        self.first = list(islice(read(), IN_MEMORY + 1))

    def examples(
        self, model: Model, encode: Callable[[list[Item]], Iterable[Example]]
    ) -> Sequence[Example]:
        if len(self.first) <= IN_MEMORY:
            return list(encode(self.first))

        def encoded() -> Iterator[Example]:
            items = iter(self._read())
            while some := list(islice(items, _AT_ONCE)):
                yield from encode(some)

        if (rule := _tokenizer_identity(model.text)) is None:
            log.info("This model's tokens cannot be cached, so the examples stay in memory.")
            return list(encoded())
        key = cache_key([_VERSION, self._content(), rule])
        folder = cache_folder() / "tokens" / key
        with suppress(UserError, OSError, ValueError, KeyError, TypeError):
            return Stored(folder)
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(folder.with_suffix(".lock")):
                with suppress(UserError, OSError, ValueError, KeyError, TypeError):
                    return Stored(folder)  # another rank or run has made it meanwhile
                log.info("Tokenising into %s, for later starts too.", folder.parent)
                _write(folder, encoded(), model)
                return Stored(folder)
        except OSError as error:
            log.warning(
                "Cannot cache tokens in %s (%s), so they stay in memory. FW_CACHE can move it.",
                folder.parent,
                error.strerror,
            )
            return list(encoded())
