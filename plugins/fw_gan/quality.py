"""How alike samples and real sequences are: by n-grams, and in the eyes of a masked model."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import TypeVar

import numpy as np

from fw import UserError
from fw.core import Tokens

MAX_TRAIN_BLOCKS, _MAX_TEST_BLOCKS = 5000, 1000
T = TypeVar("T")


def mean_sentence_bleu(
    samples: Sequence[Tokens], references: Sequence[Tokens], orders: Sequence[int]
) -> dict[int, float]:
    """On 0-100, for each highest order, with all references for every sample.

    A match count of zero is replaced by 0.1.
    """
    logs: list[list[float]] = [[] for _ in samples]
    for order in range(1, max(orders) + 1):
        for own, precision in zip(logs, _precisions(samples, references, order), strict=True):
            own.append(math.log(precision))
    lengths = set(map(len, references))

    def brevity_penalty(length: int) -> float:
        nearest = min(lengths, key=lambda other: (abs(other - length), other))
        return math.exp(min(0, 1 - nearest / length)) if length else 0

    pairs = [(brevity_penalty(len(sample)), own) for sample, own in zip(samples, logs, strict=True)]
    return {n: 100 * fmean(b * math.exp(fmean(own[:n])) for b, own in pairs) for n in orders}


def _precisions(samples: Sequence[Tokens], references: Sequence[Tokens], order: int) -> list[float]:
    """Each sample's n-gram precision, with counts clipped to the highest in any one reference."""
    counts = [_ngrams(sample, order) for sample in samples]
    highest = dict.fromkeys((gram for each in counts for gram in each), 0)
    for reference in references:
        for gram, count in _ngrams(reference, order).items():
            if highest.get(gram, count) < count:
                highest[gram] = count
    precisions = []
    for each in counts:
        matches = sum(min(count, highest[gram]) for gram, count in each.items())
        precisions.append((matches or 0.1) / max(1, each.total()))
    return precisions


def _ngrams(tokens: Tokens, order: int) -> Counter[tuple[int, ...]]:
    return Counter(zip(*(tokens[offset:] for offset in range(order)), strict=False))


def full_blocks(tokens: Tokens, length: int) -> list[Tokens]:
    return [tokens[at : at + length] for at in range(0, len(tokens) - length + 1, length)]


def spread(items: Sequence[T], size: int) -> list[T]:
    """At most `size` of them, still in order.

    At random, since a stride could take the same place in every sample, and so give them away.
    """
    chosen = np.random.default_rng(0).permutation(len(items))[:size]
    return [items[number] for number in sorted(chosen.tolist())]


def balanced(
    real: Sequence[Tokens], fake: Sequence[Tokens], most: int = MAX_TRAIN_BLOCKS + _MAX_TEST_BLOCKS
) -> list[list[Tokens]]:
    """Equally many of each."""
    require_blocks(real, fake)
    size = min(len(real), len(fake), most)
    return [spread(real, size), spread(fake, size)]


def require_blocks(real: Sequence[Tokens], fake: Sequence[Tokens]) -> None:
    if min(len(real), len(fake)) < 2:
        raise UserError(
            f"the classifier has {len(real)} real and {len(fake)} generated blocks, and needs at "
            "least 2 of each. Lower the evaluator's block_length, or draw more samples."
        )


class Classifier:
    """A linear SVM with C = 1, on standardised features."""

    def __init__(self, real: np.ndarray, fake: np.ndarray) -> None:
        from sklearn import pipeline, preprocessing, svm  # here, since it takes a second

        # `SVC` solves this too, but takes minutes where the classes overlap.
        machine = svm.LinearSVC(C=1, loss="hinge", tol=0.1, max_iter=10**6, random_state=0)
        self._is_real = pipeline.make_pipeline(preprocessing.StandardScaler(), machine)
        self._is_real.fit(np.concatenate([real, fake]), np.repeat([1, 0], [len(real), len(fake)]))

    def accuracy(self, real: np.ndarray, fake: np.ndarray) -> float:
        """The mean of the two classes' accuracies, whatever their sizes."""
        predict = self._is_real.predict
        return float(predict(real).mean() + 1 - predict(fake).mean()) / 2


def classifier_accuracy(real: np.ndarray, fake: np.ndarray) -> float:
    """It is fitted on each class's first 80%, and scored on the rest."""
    cut = min(len(real) * 4 // 5, MAX_TRAIN_BLOCKS)
    return Classifier(real[:cut], fake[:cut]).accuracy(real[cut:], fake[cut:])
