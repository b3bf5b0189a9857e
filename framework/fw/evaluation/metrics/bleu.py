"""BLEU and self-BLEU, on sacrebleu."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import zip_longest
from statistics import fmean
from typing import Any, Literal

import attrs

from fw.config import Count, UserError, register
from fw.core.scores.example_scores import PooledScore, Rows
from fw.evaluation.metrics.common import References, check_aligned, ngrams
from fw.evaluation.metrics.words import spaced


@register("metric", "bleu")
@attrs.frozen
class Bleu:
    """Corpus BLEU from sacrebleu, 0-100, with its exponential smoothing."""

    lowercase: bool = False
    """Whether case is ignored."""
    max_order: Count = 4
    """The length of the longest n-grams that are counted."""
    tokenize: Literal["auto", "13a", "intl", "zh", "char", "none"] = "auto"
    """The name of sacrebleu's tokenizer. `auto` is `13a`, but takes a script without spaces
    character by character, as `zh` does."""

    def __call__(self, predictions: Sequence[str], references: References) -> float:
        check_aligned(predictions, references)
        # None, because an empty string would count as a reference of length zero.
        columns = list(zip_longest(*references, fillvalue=None))
        value = self._scorer().corpus_score(list(predictions), columns).score
        return PooledScore(value, "bleu", lambda: self._counts(predictions, references))

    def _counts(self, predictions: Sequence[str], references: References) -> Rows:
        scorer = self._scorer()
        scorer.effective_order = True  # changes no count, and sacrebleu warns without it
        results = map(scorer.sentence_score, predictions, references)
        return [[each.sys_len, each.ref_len, *each.counts, *each.totals] for each in results]

    def _scorer(self) -> Any:
        import sacrebleu

        def scorer(tokenize: str) -> Any:
            return sacrebleu.BLEU(self.lowercase, True, tokenize, max_ngram_order=self.max_order)

        if self.tokenize != "auto":
            return scorer(self.tokenize)
        either = scorer("13a")
        usual, chinese = either.tokenizer, scorer("zh").tokenizer

        def tokenize(text: str) -> str:
            composed, apart = unicodedata.normalize("NFC", text), spaced(text)
            return str(usual(composed) if apart == composed else chinese(apart))

        either.tokenizer = tokenize
        return either


@register("metric", "self_bleu")
class SelfBleu(Bleu):
    """Mean sentence BLEU of each prediction against all the others, 0-100. Lower is more varied.

    A match count of zero is replaced by 0.1. References are not used.
    """

    needs_references = False

    def __call__(self, predictions: Sequence[str], references: References = ()) -> float:
        if isinstance(predictions, str) or len(predictions) < 2:
            raise UserError("self_bleu needs a list of at least two predictions.")
        scorer = self._scorer()
        texts = [text.lower() if self.lowercase else text for text in predictions]
        sentences = [scorer.tokenizer(text.rstrip()).split() for text in texts]
        counts = [[ngrams(s, order + 1) for order in range(self.max_order)] for s in sentences]
        # Clipped against the others, a count is at most the second highest of all. So one pass
        # over the n-grams stands in for comparing every pair of sentences.
        highest: dict[tuple[str, ...], list[int]] = defaultdict(lambda: [0, 0])
        for gram, count in (item for orders in counts for each in orders for item in each.items()):
            highest[gram] = sorted([*highest[gram], count])[1:]
        lengths = Counter(map(len, sentences))

        def score(length: int, orders: list[Counter[tuple[str, ...]]]) -> float:
            matches = [sum(min(n, highest[gram][0]) for gram, n in each.items()) for each in orders]
            others = lengths - Counter([length])
            nearest = min(others, key=lambda other: (abs(other - length), other))
            totals = [each.total() for each in orders]
            result = scorer.compute_bleu(
                matches, totals, length, nearest, "floor", 0.1, True, self.max_order
            )
            return float(result.score)

        return fmean(score(len(s), orders) for s, orders in zip(sentences, counts, strict=True))
