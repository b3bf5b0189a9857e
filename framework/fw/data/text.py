"""Plain text for language modelling."""

import logging
import re
from pathlib import Path
from typing import Literal

from fw.config import Count, UserError, register
from fw.core import Example, Model
from fw.data.readers import read_text
from fw.data.table import MaxLength

log = logging.getLogger(__name__)

_SEPARATORS = {"line": r"\n", "paragraph": r"\n\s*\n", "file": r"\Z"}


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
    ) -> None:
        files = [path]
        if path.is_dir():
            files = sorted(file for file in path.rglob("*") if file.suffix.lower() == ".txt")
        texts = (re.sub(r"\r\n?", "\n", read_text(file)) for file in files)
        parts = (part for text in texts for part in re.split(_SEPARATORS[document], text))
        self.documents = [part.strip("\n") for part in parts if part.strip()][:limit]
        self.max_length = max_length
        self.path = path
        if not self.documents:
            raise UserError(f"there is no text in {path}.")

    def examples(self, model: Model) -> list[Example]:
        text = model.text
        if not text.joined:
            raise UserError("plain text has no prompt for an encoder. Use table, or a causal_lm.")
        limit = text.limit(self.max_length)
        examples, long_ones = [], 0
        for document, ids in zip(self.documents, text.tokenize(self.documents), strict=True):
            tokens = (text.start, *ids, text.end)
            starts = range(1, len(tokens), (limit or len(tokens)) - 1)
            long_ones += len(starts) > 1
            for start in starts:
                target = tokens[start : start + starts.step]
                shown = document if len(starts) == 1 else text.decode(target)
                examples.append(Example(tokens[start - 1 : start], target, target_text=shown))
        if long_ones:
            log.info(
                "%s: %d of %d documents are over %d tokens, and were split into pieces.",
                *(self.path.name, long_ones, len(self.documents), limit),
            )
        return examples
