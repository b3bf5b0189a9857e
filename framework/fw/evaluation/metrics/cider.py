"""CIDEr-D (Vedantam et al., 2015)."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

import regex

from fw.config import UserError, register
from fw.core.scores.example_scores import mean_score
from fw.evaluation.metrics.common import References, check_aligned, ngrams
from fw.evaluation.metrics.words import spaced

_ORDERS = range(1, 5)
_SIGMA = 6

# Close to the Penn Treebank tokeniser of the official scorer, with punctuation dropped.
_CLITIC = r"(?:n't|'(?:s|re|ll|ve|d|m))\b"
_PART = r"[\p{L}\p{N}_][\p{L}\p{N}\p{M}_]*"
_WORD = regex.compile(rf"{_CLITIC}|\d+(?:[.,]\d+)+|{_PART}(?:[-/]{_PART})*|[£#$%&]")

_Vector = dict[tuple[str, ...], float]


def _words(text: str) -> list[str]:
    return list(_WORD.findall(regex.sub(rf"(?<=\w)({_CLITIC})", r" \1", spaced(text.lower()))))


def _clipped_cosine(ours: _Vector, theirs: _Vector) -> float:
    norms = math.hypot(*ours.values()) * math.hypot(*theirs.values())
    overlap = sum(min(ours[gram], theirs[gram]) * theirs[gram] for gram in ours if gram in theirs)
    return overlap / norms if norms else 0.0


@register("metric", "cider")
class Cider:
    """CIDEr-D as the COCO and E2E scorers compute it, on their scale of 0-10."""

    def __call__(self, predictions: Sequence[str], references: References) -> float:
        check_aligned(predictions, references)
        groups = [[_words(text) for text in group] for group in references]
        if len(groups) < 2:
            raise UserError("cider weighs words by their rarity, so it needs at least two prompts.")
        frequency = Counter(
            gram
            for group in groups
            for gram in {g for words in group for order in _ORDERS for g in ngrams(words, order)}
        )

        def vectors(words: list[str]) -> list[_Vector]:
            return [
                {
                    g: n * math.log(len(groups) / max(1, frequency[g]))
                    for g, n in ngrams(words, order).items()
                }
                for order in _ORDERS
            ]

        def score(words: list[str], group: list[list[str]]) -> float:
            ours = vectors(words)
            return 10 * fmean(
                fmean(map(_clipped_cosine, ours, vectors(other)))
                * math.exp(-((len(words) - len(other)) ** 2) / (2 * _SIGMA**2))
                for other in group
            )

        return mean_score(list(map(score, map(_words, predictions), groups)))
