"""Metrics that score each prediction against its closest reference, and average, on 0-100."""

import string
from collections import Counter
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Literal

import attrs

from fw.config import UserError, register
from fw.core.scores.example_scores import mean_score
from fw.evaluation.metrics.common import References, check_aligned

_PUNCTUATION_TO_SPACE = str.maketrans(dict.fromkeys(string.punctuation, " "))
_PUNCTUATION_DROPPED = str.maketrans("", "", string.punctuation)


def _best_of_each(
    score: Callable[[str, str], float], predictions: Sequence[str], references: References
) -> list[float]:
    check_aligned(predictions, references)
    pairs = zip(predictions, references, strict=True)
    return [100 * max(score(text, each) for each in group) for text, group in pairs]


def _plain_words(text: str) -> list[str]:
    words = text.lower().translate(_PUNCTUATION_TO_SPACE).split()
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
            return (
                _plain_words(text.translate(_PUNCTUATION_DROPPED))
                if self.normalize
                else text.split()
            )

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


@register("metric", "rouge")
@attrs.frozen
class Rouge:
    """ROUGE F1 from rouge-score, 0-100, as the mean of `variants`. It sees only a-z and 0-9."""

    variants: Sequence[Literal["rouge1", "rouge2", "rougeL", "rougeLsum"]] = ("rougeL",)
    """The score is the mean of these."""
    stem: bool = True
    """Whether words are compared by their Porter stems."""

    def __attrs_post_init__(self) -> None:
        if not self.variants:
            raise UserError("give at least one.", ".variants")

    def __call__(self, predictions: Sequence[str], references: References) -> float:
        from rouge_score import rouge_scorer, tokenizers

        tokenizer = tokenizers.DefaultTokenizer(self.stem)
        if not any(tokenizer.tokenize(text) for group in references for text in group):
            raise UserError("rouge sees only a-z and 0-9, and the references have none. Try bleu.")

        def scores(variant: str) -> list[float]:
            scorer = rouge_scorer.RougeScorer([variant], tokenizer=tokenizer)
            return _best_of_each(
                lambda a, b: scorer.score(b, a)[variant].fmeasure, predictions, references
            )

        return mean_score([fmean(each) for each in zip(*map(scores, self.variants), strict=True)])
