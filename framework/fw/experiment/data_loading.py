"""An experiment's data sets: each read once, encoded for a model, counted and fingerprinted."""

import hashlib
import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from fw.base.errors import located, suggest
from fw.base.paths import file_sha256, files_in
from fw.config import Lazy, UserError
from fw.config.construct import Reference, canonical, walk
from fw.core import Dataset, Example, Model
from fw.core.runtime.randomness import private_random
from fw.data.datasets.summary import Summary, summarize

log = logging.getLogger(__name__)


class Datasets:
    def __init__(self, configs: Mapping[str, Lazy[Dataset]], seed: int) -> None:
        self.configs, self._seed = configs, seed
        self._read: dict[str, Dataset] = {}
        self._summaries: dict[str, Summary] = {}

    def read(self, keys: Iterable[str]) -> None:
        for key in keys:
            if key not in self.configs:
                raise UserError(f'there is no data set "{key}". {suggest(key, self.configs)}')
            if key not in self._read:
                self._read[key] = self.configs[key].build()

    def encode(self, key: str, model: Model) -> Sequence[Example]:
        self.read([key])
        with located(f"data.{key}"), private_random(torch.device("cpu"), self._seed):
            examples = self._read[key].examples(model)
            if not examples:
                raise UserError("it has no examples.")
        summary = self._summaries[key] = summarize(examples, model)
        log.info(
            "data.%s: %s examples, %s tokens (%s scored), the longest %d.",
            key,
            f"{summary.examples:,}",
            f"{summary.tokens:,}",
            f"{summary.scored:,}",
            summary.longest,
        )
        if summary.cut_examples:
            log.warning(
                "data.%s: %d of %d examples were over the length limit, and lost %d tokens in all. "
                "Raise max_length to keep them whole.",
                key,
                summary.cut_examples,
                summary.examples,
                summary.cut_tokens,
            )
        if lost := summary.unwritable:
            log.warning(
                "data.%s: the model cannot write %d words of the targets, such as %s. %s",
                *(key, lost.total(), ", ".join(repr(word) for word, _ in lost.most_common(3))),
                model.text.unwritable_advice,
            )
        return examples

    def describe(self, key: str) -> dict[str, Any]:
        """As it was last encoded."""
        summary = self._summaries[key]
        return {
            "config": canonical(self.configs[key]),
            "files": [_describe_file(path) for path in self.files(key)],
            "examples": summary.examples,
            "cut": summary.cut_examples,
            "tokens_sha256": summary.sha256,
        }

    def files_changed(self, key: str, described: Mapping[str, Any]) -> bool:
        """Only a file that has been touched is read, and one that is gone does not count."""
        try:
            pairs = list(zip(self.files(key, public=False), described["files"], strict=True))
        except (UserError, ValueError):
            return False
        return any(
            (path.is_dir() or path.stat().st_mtime != then["modified"])
            and _sha256(path) != then["sha256"]
            for path, then in pairs
        )

    def files(self, key: str, public: bool = True) -> list[Path]:
        """The files and folders that its config names. A missing one is an error."""
        named = [p for p in walk(self.configs[key]) if isinstance(p, Reference)]
        wanted = [p for p in named if p.annotation is Path and (public or isinstance(p.value, str))]
        return [each.resolve() for each in wanted]


def _describe_file(path: Path) -> dict[str, Any]:
    return {"path": str(path), "sha256": _sha256(path), "modified": path.stat().st_mtime}


def _sha256(path: Path) -> str:
    """Of a folder, only its files' names and sizes: it may hold gigabytes that nobody reads."""
    if path.is_file():
        return file_sha256(path)
    files = (file for file in files_in(path) if file.exists())
    listing = [(file.relative_to(path).as_posix(), file.stat().st_size) for file in files]
    return hashlib.sha256(repr(listing).encode()).hexdigest()
