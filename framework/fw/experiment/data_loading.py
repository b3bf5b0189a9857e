"""An experiment's data sets: each read once, encoded for a model, counted and fingerprinted."""

import hashlib
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from fw.base.checksums import files_sha256
from fw.base.errors import located, suggest
from fw.base.paths import files_in, matches
from fw.config import Lazy, UserError
from fw.config.annotations import PathPattern
from fw.config.construct import Reference, canonical, walk
from fw.config.secrets import stands_for
from fw.core import Dataset, Example, Model
from fw.core.runtime.randomness import private_random
from fw.data.datasets.chat import Chat
from fw.data.datasets.concat import examples_of
from fw.data.datasets.summary import Summary, summarize
from fw.data.datasets.token_files import TokenFiles
from fw.data.disk_cache import cache_key
from fw.experiment.length_limit import refuse_unasked_cuts
from fw.experiment.plan import data_parts

log = logging.getLogger(__name__)

_HASHED_BYTES = 2**28


class Datasets:
    def __init__(self, configs: Mapping[str, Lazy[Dataset]], seed: int) -> None:
        self.configs, self._seed = configs, seed
        self._read: dict[str, Dataset] = {}
        self._summaries: dict[str, Summary] = {}
        self.encoded: dict[str, Sequence[Example]] = {}
        """Each set as it was last encoded."""

    def read(self, keys: Iterable[str]) -> None:
        for key in keys:
            if key not in self.configs:
                raise UserError(f'there is no data set "{key}". {suggest(key, self.configs)}')
            if key not in self._read:
                self._read[key] = self.configs[key].build()

    def examples(self, key: str, model: Model) -> Sequence[Example]:
        self.read([key])
        with located(f"data.{key}"), private_random(torch.device("cpu"), self._seed):
            examples = examples_of(self._read[key], model)
            if not examples:
                raise UserError("it has no examples.")
        return examples

    def encode(self, key: str, model: Model, may_cut: bool = False) -> Sequence[Example]:
        """Its examples, which are counted, reported on, and remembered for `describe`.

        Rows over the model's limit are an error, unless the config asks for the cut, or `may_cut`.
        """
        examples = self.examples(key, model)
        summary, config = summarize(examples, model), self.configs[key]
        if summary.cut_examples and not may_cut:
            refuse_unasked_cuts(config, summary, model)
        elif summary.cut_examples and config.component.factory is Chat:
            # Only if it is asked to does it leave a conversation out.
            limit = config.config.get("max_length") or model.text.max_length
            examples = config.replace(max_length=limit).build().examples(model)
            summary = summarize(examples, model)
        self.encoded[key], self._summaries[key] = examples, summary
        log.info(
            "data.%s: %s examples, %s tokens (%s scored), the longest %d.",
            key,
            f"{summary.examples:,}",
            f"{summary.tokens:,}",
            f"{summary.scored:,}",
            summary.longest,
        )
        if summary.cut_examples:
            log.info(
                "data.%s: %d of %d examples were over the length limit, and lost %d tokens in all.",
                key,
                summary.cut_examples,
                summary.examples,
                summary.cut_tokens,
            )
        if lost := summary.unwritable:
            log.info(
                "data.%s: the model cannot write %d of the targets' words, such as %s. %s",
                key,
                lost.total(),
                ", ".join(repr(word) for word, _ in lost.most_common(3)),
                model.text.unwritable_advice,
            )
        return examples

    def describe(self, key: str) -> dict[str, Any]:
        """As it was last encoded."""
        summary = self._summaries[key]
        return {
            "config": canonical(self.configs[key]),
            "files": self._described_files(key),
            "examples": summary.examples,
            "cut": summary.cut_examples,
            "tokens_sha256": summary.sha256,
            "examples_sha256": summary.whole_sha256,
        }

    def difference(self, key: str, then: Mapping[str, Any]) -> str | None:
        """How it differs, as it was last encoded, from an earlier description."""
        now = self._summaries[key]
        if then["tokens_sha256"] not in (None, now.sha256) or then["examples"] != now.examples:
            counts = f"{then['examples']} then, {now.examples} now"
            return "other examples" if then["examples"] == now.examples else counts
        if then["examples_sha256"] not in (None, now.whole_sha256):
            return "their tokens are, but not their texts, tasks or extras"
        if then["examples_sha256"] is not None and not now.has_opaque_objects:
            return None
        if then["tokens_sha256"] is not None and not now.has_further_fields:
            return None
        # No hash covers all that they hold, so their sources must vouch for the rest.
        if self.files_changed(key, then):
            return "their files have changed"
        if not stands_for(then["config"], canonical(self.configs[key])):
            return "their config has changed"
        if any(path.is_dir() for path in self.files(key)):
            log.warning(
                "data.%s: this run has kept only the names and sizes of a folder's files. An edit "
                "that left those and the tokens alone is not noticed.",
                key,
            )
        return None

    def files_changed(self, key: str, described: Mapping[str, Any]) -> bool:
        """A file that is gone does not count, and a public one cannot change."""
        for reference, then in zip(self._references(key), described["files"], strict=False):
            with suppress(UserError):
                is_hashed = isinstance(reference.value, str) and "sha256" in then
                now = _describe(reference) if is_hashed else then
                if any(now[n] != then[n] for n in ("sha256", "contents") if n in then and n in now):
                    return True
        return False

    def files(self, key: str) -> list[Path]:
        """The files, folders and globs that its config names. A missing one is an error."""
        return [each.resolve() for each in self._references(key)]

    def _references(self, key: str) -> list[Reference]:
        named = [part for part in walk(self.configs[key]) if isinstance(part, Reference)]
        return [each for each in named if each.annotation in (Path, PathPattern)]

    def _described_files(self, key: str) -> list[dict[str, Any]]:
        """Files of ids are too large to hash here, and the hash of their examples covers them."""
        parts = (
            each for each in data_parts(self.configs[key]) if each.component.factory is TokenFiles
        )
        mapped = list(walk(list(parts)))
        return [
            {"path": str(each.resolve())} if each in mapped else _describe(each)
            for each in self._references(key)
        ]


def _describe(reference: Reference) -> dict[str, Any]:
    path: Path = reference.resolve()
    if path.is_file():
        [digest] = files_sha256([path])
        return {"path": str(path), "sha256": digest, "modified": path.stat().st_mtime}
    if not path.exists():
        return {"path": str(path), "sha256": cache_key(files_sha256(matches(path)))}
    files = [file for file in files_in(path) if file.exists()]
    listing = [(file.relative_to(path).as_posix(), file.stat().st_size) for file in files]
    described = {"path": str(path), "sha256": hashlib.sha256(repr(listing).encode()).hexdigest()}
    # Another data set's folder may hold gigabytes that nobody reads.
    if reference.annotation is PathPattern or sum(size for _, size in listing) <= _HASHED_BYTES:
        readable = [file for file in files if file.is_file() and os.access(file, os.R_OK)]
        described["contents"] = cache_key(files_sha256(readable))
    return described
