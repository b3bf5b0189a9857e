"""Plain text for language modelling."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice
from pathlib import Path
from typing import Literal

from fw.base.limits import MAX_CHARACTERS, too_long
from fw.base.paths import file_sha256, files_in
from fw.base.text_files import TextFile
from fw.config import Count, UserError, register
from fw.core import Example, Model
from fw.data.datasets.table import MaxLength
from fw.data.datasets.token_cache import Source

log = logging.getLogger(__name__)


def _documents(file: TextFile, unit: str) -> Iterator[str]:
    file.announce("text")
    groups: Iterable[Iterable[str]] = ([line] for line in file.lines())
    if unit == "paragraph":
        groups = (lines for _, lines in groupby(file.lines(), str.isspace))
    for lines in [file.lines()] if unit == "file" else groups:
        kept, size = [], 0
        for line in lines:
            kept.append(line)
            if (size := size + len(line)) > MAX_CHARACTERS:
                raise too_long(str(file.path), "Choose a smaller unit as document.")
        if (text := "".join(kept)).strip():
            yield text.strip("\n")


def _is_text(path: Path) -> bool:
    return path.name.lower().endswith((".txt", ".txt.gz"))


@register("dataset", "text")
class Text:
    """A text file, or a folder of .txt files. Every token of every document is scored once.

    A document over `max_length` is split into pieces, each led by the token before it.
    """

    def __init__(
        self,
        path: Path,
        document: Literal["line", "paragraph", "file"] = "line",
        max_length: MaxLength | None = None,
        limit: Count | None = None,
        encoding: str | None = None,
    ) -> None:
        files = list(filter(_is_text, files_in(path))) if path.is_dir() else [path]
        self.source = Source(
            lambda: islice(
                (d for f in files for d in _documents(TextFile(f, encoding), document)), limit
            ),
            lambda: ["text", list(map(file_sha256, files)), document, max_length, limit, encoding],
        )
        self.max_length, self.path = max_length, path
        if not self.source.first:
            raise UserError(f"there is no text in {path}.")

    def examples(self, model: Model) -> Sequence[Example]:
        text = model.text
        if not text.joined:
            raise UserError("plain text has no prompt for an encoder. Use table, or a causal_lm.")
        limit, total, long_ones = text.limit(self.max_length), 0, 0

        def encode(documents: list[str]) -> Iterator[Example]:
            nonlocal total, long_ones
            for document, ids in zip(documents, text.tokenize(documents), strict=True):
                tokens = (text.start, *ids, text.end)
                starts = range(1, len(tokens), (limit or len(tokens)) - 1)
                total += 1
                if len(starts) > 1:
                    long_ones += 1
                for start in starts:
                    target = tokens[start : start + starts.step]
                    shown = document if len(starts) == 1 else text.decode(target)
                    yield Example(tokens[start - 1 : start], target, target_text=shown)

        examples = self.source.examples(model, encode)
        if long_ones:
            log.info(
                "%s: %d of %d documents are over %d tokens, and were split into pieces.",
                self.path.name,
                long_ones,
                total,
                limit,
            )
        return examples
