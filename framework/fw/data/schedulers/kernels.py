"""Episodes whose outer examples are near the inner ones under a kernel (Conklin et al., 2021)."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import combinations
from math import comb
from typing import Annotated, Any

import numpy as np

from fw.config import Count, Positive, Range, UserError, register
from fw.core import Example
from fw.data.disk_cache import cached_arrays
from fw.data.schedulers.feed import Feed
from fw.data.schedulers.neighbours import NeighbourEpisodes, lowest_costs

log = logging.getLogger(__name__)

Features = Mapping[Hashable, float]

_CACHE_VERSION = 1
_FINAL_FULL_STOP = re.compile(r"\.(?=\W*$)")
_MOST_SUBSEQUENCES = 2**25


class KernelEpisodes(NeighbourEpisodes):
    """A base for a kernel that is the dot product of two sparse, non-negative feature vectors.

    Args:
        normalize: Whether K(x, y) is divided by the root of K(x, x) K(y, y).
    """

    def find_neighbours(
        self,
        items: Sequence[Any],
        features: Callable[[Any], Features],
        settings: Any,
        top_k: int,
        normalize: bool,
    ) -> None:
        """`items` has one for each example. They and `settings` are JSON, and key the cache."""
        count = min(top_k, len(items) - 1)
        if count < self._outer_batches:
            raise UserError(
                f"each example needs {self._outer_batches} neighbours, but top_k is {top_k}, and "
                f"there are {len(items) - 1} others. Lower outer_batches, or raise those."
            )

        def search() -> dict[str, np.ndarray]:
            log.info("Finding the %d nearest neighbours of %s examples.", count, f"{len(items):,}")
            return _most_similar(_matrix(items, features, normalize), count)

        key = [_CACHE_VERSION, settings, count, normalize, items]
        found = self.feed.runtime.ranks.on_main(lambda: cached_arrays("neighbours", key, search))
        self._nearest, self._similarities = found["rows"], found["similarities"]
        if not self._similarities.any():
            log.warning("No two examples have anything in common, so neighbours are arbitrary.")


@register("data_scheduler", "string_kernel")
class StringKernelEpisodes(KernelEpisodes):
    """As `edit_distance`, by the subsequences of words that two prompts share.

    Each has at most `max_words` words, and counts `decay` to the power of its two spans.
    A kept `column` can take the prompt's place.

    Args:
        decay: A shared subsequence counts this to the power of the words that it spans.
        max_words: The length of the longest subsequences that are counted.
        column: A kept column to compare in the place of the prompt.
    """

    def __init__(
        self,
        feed: Feed,
        outer_batches: Count = 1,
        top_k: Count = 100,
        temperature: Positive = 1.0,
        uniform: Annotated[float, Range(0, 1)] = 0.0,
        decay: Annotated[float, Range(0, 1, open_low=True)] = 1.0,
        max_words: Count = 4,
        normalize: bool = True,
        column: str | None = None,
    ) -> None:
        super().__init__(feed, outer_batches, temperature, uniform)
        prompts = [_words(example, column) for example in feed.examples]
        total = sum(comb(len(words), n + 1) for words in prompts for n in range(max_words))
        if total > _MOST_SUBSEQUENCES:
            raise UserError(
                f"the prompts have {total:,} subsequences, and {_MOST_SUBSEQUENCES:,} is the most. "
                "Lower max_words, or name a shorter column."
            )
        self.find_neighbours(
            prompts,
            lambda words: subsequences(words, max_words, decay),
            ["string", max_words, decay],
            top_k,
            normalize,
        )


def _words(example: Example, column: str | None) -> Sequence[Hashable]:
    if column and not isinstance(example.extra.get(column), str):
        raise UserError(f"{example.where} has no such text. Give keep: ['{column}'].", ".column")
    text = example.extra[column] if column else example.prompt_text
    return _FINAL_FULL_STOP.sub("", text).split() or example.prompt


def subsequences(words: Sequence[Hashable], max_words: int, decay: float) -> Features:
    features: dict[Hashable, float] = defaultdict(float)
    for length in range(1, max_words + 1):
        for places in combinations(range(len(words)), length):
            features[tuple(words[at] for at in places)] += decay ** (places[-1] - places[0] + 1)
    return features


def _matrix(items: Sequence[Any], features: Callable[[Any], Features], normalize: bool) -> Any:
    from sklearn import preprocessing
    from sklearn.feature_extraction import DictVectorizer

    matrix = DictVectorizer(dtype=np.float32, sort=False).fit_transform(map(features, items))
    return preprocessing.normalize(matrix) if normalize else matrix


def _most_similar(matrix: Any, count: int) -> dict[str, np.ndarray]:
    transposed, total = matrix.T.tocsr(), matrix.shape[0]
    # The bits of a non-negative float rise with its value, and leave the highest cost free.
    highest = np.uint32(2**31)

    def costs(part: slice) -> np.ndarray:
        found = highest - (matrix[part] @ transposed).toarray().view(np.uint32)
        found[np.arange(len(found)), np.arange(total)[part]] = highest + 1  # itself
        return found

    rows, lowest = lowest_costs(costs, total, count)
    return {"rows": rows, "similarities": (highest - lowest).view(np.float32)}
