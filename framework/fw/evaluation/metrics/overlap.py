"""Metrics that score each prediction against its closest reference, and average, on 0-100."""

import string
from collections import Counter
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Literal

import attrs
import regex

from fw.config import UserError, register
from fw.core.scores.example_scores import mean_score
from fw.evaluation.metrics.common import References, check_aligned
from fw.evaluation.metrics.words import spaced, split_words

_PUNCTUATION = regex.escape(string.punctuation + "«»¿¡")
_OTHER_SCRIPT = regex.compile(r"[\p{L}--[\p{Latin}\p{Common}]]", regex.VERSION1)
_LETTERS_AND_DIGITS = regex.compile(r"[\p{L}\p{Nd}][\p{L}\p{Nd}\p{M}]*")


def _best_of_each(
    score: Callable[[str, str], float], predictions: Sequence[str], references: References
) -> list[float]:
    check_aligned(predictions, references)
    pairs = zip(predictions, references, strict=True)
    return [100 * max(score(text, each) for each in group) for text, group in pairs]


def _plain_words(text: str, for_punctuation: str = " ") -> list[str]:
    # In English, SQuAD and ConvAI2 keep typographic quotes and dashes.
    more = r"\p{P}" if _OTHER_SCRIPT.search(text) else ""
    words = split_words(regex.sub(f"[{_PUNCTUATION}{more}]", for_punctuation, text.lower()))
    return [word for word in words if word not in ("a", "an", "the")]


@register("metric", "exact_match")
@attrs.frozen
class ExactMatch:
    """The percentage of predictions equal to a reference, apart from spacing.

    `normalize` also drops case, punctuation and English articles, as SQuAD does.
    """

    normalize: bool = False
    """Whether case, punctuation and English articles are ignored, as in SQuAD."""

    def __call__(self, predictions: Sequence[str], references: References) -> float:

        def words(text: str) -> list[str]:
            return _plain_words(text, "") if self.normalize else split_words(text)

        return mean_score(_best_of_each(lambda a, b: words(a) == words(b), predictions, references))


@register("metric", "token_f1")
class TokenF1:
    """Word-overlap F1 as in ConvAI2, 0-100: without case, punctuation or English articles."""

    def __call__(self, predictions: Sequence[str], references: References) -> float:
        def f1(prediction: str, reference: str) -> float:
            ours, theirs = Counter(_plain_words(prediction)), Counter(_plain_words(reference))
            overlap = (ours & theirs).total()
            return 2 * overlap / (ours.total() + theirs.total()) if overlap else 0.0

        return mean_score(_best_of_each(f1, predictions, references))


class _RougeTokenizer:
    """rouge-score's own sees only a-z and 0-9, so it gets just the words that are made of those."""

    def __init__(self, stem: bool) -> None:
        from rouge_score import tokenizers

        self._english = tokenizers.DefaultTokenizer(stem)

    def tokenize(self, text: str) -> list[str]:
        words = _LETTERS_AND_DIGITS.findall(spaced(text.lower()))
        return [self._english.tokenize(word)[0] if word.isascii() else word for word in words]


@register("metric", "rouge")
@attrs.frozen
class Rouge:
    """ROUGE F1 from rouge-score, 0-100, as the mean of `variants`."""

    variants: Sequence[Literal["rouge1", "rouge2", "rougeL", "rougeLsum"]] = ("rougeL",)
    """The score is the mean of these."""
    stem: bool = True
    """Whether English words are compared by their Porter stems."""

    def __attrs_post_init__(self) -> None:
        if not self.variants:
            raise UserError("give at least one.", ".variants")

    def __call__(self, predictions: Sequence[str], references: References) -> float:
        from rouge_score import rouge_scorer

        tokenizer = _RougeTokenizer(self.stem)
        if not any(tokenizer.tokenize(text) for group in references for text in group):
            raise UserError("rouge compares words, and the references have none. Try bleu.")

        def scores(variant: str) -> list[float]:
            scorer = rouge_scorer.RougeScorer([variant], tokenizer=tokenizer)
            return _best_of_each(
                lambda a, b: scorer.score(b, a)[variant].fmeasure, predictions, references
            )

        return mean_score([fmean(each) for each in zip(*map(scores, self.variants), strict=True)])
