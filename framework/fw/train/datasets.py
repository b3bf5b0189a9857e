"""An experiment's data sets: each read once, encoded for a model, counted and fingerprinted."""

import hashlib
import logging
from array import array
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from fw.config import Lazy, UserError
from fw.config.construct import Reference, canonical, walk
from fw.config.errors import located, suggest
from fw.config.paths import file_sha256
from fw.core import Dataset, Example, Model

log = logging.getLogger(__name__)


class Datasets:
    def __init__(self, configs: Mapping[str, Lazy[Dataset]]) -> None:
        self.configs = configs
        self._read: dict[str, Dataset] = {}

    def read(self, keys: Iterable[str]) -> None:
        for key in keys:
            if key not in self.configs:
                raise UserError(f'there is no data set "{key}". {suggest(key, self.configs)}')
            if key not in self._read:
                self._read[key] = self.configs[key].build()

    def encode(self, key: str, model: Model) -> Sequence[Example]:
        self.read([key])
        with located(f"data.{key}"):
            examples = self._read[key].examples(model)
            if not examples:
                raise UserError("it has no examples.")
        scored = sum(len(example.target) for example in examples)
        log.info(
            "data.%s: %s examples, %s tokens (%s scored), the longest %d.",
            *(key, f"{len(examples):,}", f"{sum(map(len, examples)):,}", f"{scored:,}"),
            max(map(len, examples)),
        )
        if cuts := [example.cut for example in examples if example.cut]:
            log.warning(
                "data.%s: %d of %d examples were over the length limit, and lost %d tokens in all. "
                "Raise max_length to keep them whole.",
                *(key, len(cuts), len(examples), sum(cuts)),
            )
        return examples

    def describe(self, key: str, examples: Sequence[Example]) -> dict[str, Any]:
        tokens = hashlib.sha256()
        for each in examples:
            tokens.update(array("q", (len(each.prompt), *each.prompt, *each.target, -1)))
        parts = walk(self.configs[key])
        paths = [p.resolve() for p in parts if isinstance(p, Reference) and p.annotation is Path]
        return {
            "config": canonical(self.configs[key]),
            "files": {str(path): file_sha256(path) for path in paths if path.is_file()},
            "examples": len(examples),
            "cut": sum(example.cut > 0 for example in examples),
            "tokens_sha256": tokens.hexdigest(),
        }
