"""One label for each word."""

import logging
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import attrs

from fw.config import UserError, register
from fw.core import Example
from fw.core.labels import Labelled
from fw.models.base import Task
from fw.models.label_heads import LabellingModel

log = logging.getLogger(__name__)


@register("model", "tagger")
class Tagger(LabellingModel):
    """Any AutoModelForTokenClassification. A word's tag is predicted at its first token.

    `labels` default to those of the training data, sorted.
    """

    _kind = "tagger"
    _task = Task("AutoModelForTokenClassification", "TOKEN_CLS")

    def encode_labelled(self, rows: Sequence[Labelled], max_length: int | None) -> list[Example]:
        """The words are joined by spaces, so that it sees what an export sees in running text."""
        if rows[0].pair is not None:
            raise UserError("it is for a classifier. Remove it.", ".pair")
        if not self.text.tokenizer.is_fast:
            raise UserError(
                "a tagger needs a tokenizer that tells where its tokens are. Use another."
            )
        limit = self.text.limit(max_length)
        return [self._example(row, limit) for row in rows]

    def _example(self, row: Labelled, limit: int | None) -> Example:
        words, tags = _split(row.text), row.label and _split(row.label)
        if not words:
            raise UserError(f"{row.origin} has no words. Remove it.")
        if tags is not None and len(tags) != len(words):
            raise UserError(
                f"{row.origin} has {len(words)} words and {len(tags)} tags. Give each one tag."
            )
        ids, firsts = self._tokenize(words)
        if len(firsts) < len(words):
            lost = next(word for number, word in enumerate(words) if number not in firsts)
            log.warning("%s: the tokenizer drops %r, so it is read as unknown.", row.origin, lost)
            unknown = self.text.tokenizer.unk_token or "?"
            ids, firsts = self._tokenize(
                [w if n in firsts else unknown for n, w in enumerate(words)]
            )
        if limit and len(ids) > limit:
            raise UserError(
                f"{row.origin} has {len(ids)} tokens, and the limit is {limit}. Its last words "
                "would get no tags, so split the sentence, or raise max_length."
            )
        example = Example(ids, prompt_text=" ".join(words), positions=list(firsts.values()))
        return attrs.evolve(example, labels=list(map(self._label, tags))) if tags else example

    def _tokenize(self, words: Sequence[str]) -> tuple[list[int], dict[int, int]]:
        """The ids, and the place of the first token of each word that has one."""
        encoded = self.text.tokenizer(" ".join(words), return_offsets_mapping=True, verbose=False)
        starts = [0, *accumulate(len(word) + 1 for word in words)]
        firsts: dict[int, int] = {}
        for place, (start, end) in enumerate(encoded["offset_mapping"]):
            word = bisect_right(starts, end - 1) - 1
            if end > start and end < starts[word + 1]:  # neither a mark, nor a space alone
                firsts.setdefault(word, place)
        return encoded["input_ids"], firsts


def _split(cell: Any) -> list[str]:
    return cell.split() if isinstance(cell, str) else list(cell)
