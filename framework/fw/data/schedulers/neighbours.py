"""Episodes whose outer examples resemble the inner ones (Conklin et al., 2021)."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Annotated

import numpy as np
import torch

from fw.config import Count, Positive, Range, UserError, import_extra, register
from fw.core import Example
from fw.data.disk_cache import cached_arrays
from fw.data.schedulers.episodes import EpisodeCursor, draw_by_score
from fw.data.schedulers.feed import Feed, Stream

log = logging.getLogger(__name__)

_CACHE_VERSION = 1
_CELLS_AT_ONCE = 2**22

Words = tuple[int, ...]


class NeighbourEpisodes(EpisodeCursor):
    """Each outer batch has one neighbour of each inner example. A subclass finds them.

    Args:
        top_k: A neighbour is drawn from among this many of the nearest examples.
        temperature: The higher it is, the more evenly those neighbours are drawn.
        uniform: The chance that an example gets a random partner in the place of a neighbour.
    """

    _nearest: np.ndarray
    _similarities: np.ndarray
    """Both [examples, neighbours]."""

    def __init__(self, feed: Feed, outer_batches: int, temperature: float, uniform: float) -> None:
        super().__init__(feed)
        self._outer_batches, self._temperature, self._uniform = outer_batches, temperature, uniform
        self._stream = Stream(feed, range(len(feed.examples)), feed.batch_size)

    def rows(self, number: int) -> list[list[int]]:
        inner, generator = self._stream.batch(number), self.feed.random("neighbours", number)
        scores = self._similarities[inner].astype(np.float64) / self._temperature
        places = draw_by_score(generator, scores, self._outer_batches)
        near = np.take_along_axis(self._nearest[inner], places, axis=1)
        anywhere = generator.integers(len(self.feed.examples), size=near.shape)
        outer = np.where(generator.random((len(inner), 1)) < self._uniform, anywhere, near)
        return [inner, *outer.T.tolist()]


@register("data_scheduler", "edit_distance")
class EditDistanceEpisodes(NeighbourEpisodes):
    """Each outer batch has one neighbour of each inner example, by the words of their prompts.

    Neighbours are drawn from the `top_k` nearest, with p ∝ exp(-distance / temperature). With the
    probability `uniform`, an inner example gets random examples instead.
    """

    def __init__(
        self,
        feed: Feed,
        outer_batches: Count = 1,
        top_k: Count = 100,
        temperature: Positive = 1.0,
        uniform: Annotated[float, Range(0, 1)] = 0.0,
    ) -> None:
        super().__init__(feed, outer_batches, temperature, uniform)
        prompts = _as_words(feed.examples)
        others = len(prompts) - max(Counter(prompts).values())
        if min(others, top_k) < outer_batches:
            raise UserError(
                f"each example needs {outer_batches} neighbours, but top_k is {top_k}, and one "
                f"prompt differs from only {others} others. Lower outer_batches, or raise those."
            )
        count = min(top_k, len(prompts) - 1)
        self._nearest, distances = feed.runtime.ranks.on_main(lambda: _cached(prompts, count))
        self._similarities = np.where(distances > 0, -distances.astype(np.float32), -np.inf)


def _as_words(examples: Sequence[Example]) -> list[Words]:
    numbers: dict[str | int, int] = {}
    texts = (example.prompt_text.split() or example.prompt for example in examples)
    return [tuple(numbers.setdefault(word, len(numbers)) for word in text) for text in texts]


def nearest(prompts: Sequence[Words], count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each prompt's nearest others, and their distances; both [prompts, count].

    Identical prompts come last, with distance 0. Only a few rows of distances exist at a time.
    """
    rapidfuzz = import_extra("rapidfuzz", "parsing")

    def costs(part: slice) -> np.ndarray:
        found = rapidfuzz.process.cdist(
            prompts[part],
            prompts,
            scorer=rapidfuzz.distance.Levenshtein.distance,
            dtype=np.int32,
            workers=torch.get_num_threads(),
        )
        # Subtracting 1 wraps a distance of 0 round to the largest number.
        return (found - 1).view(np.uint32)

    rows, lowest = lowest_costs(costs, len(prompts), count)
    return rows, lowest.view(np.int32) + 1


def lowest_costs(
    costs: Callable[[slice], np.ndarray], total: int, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's cheapest columns, and their costs. `costs` gives some rows of a uint32 square."""
    rows, lowest = np.empty((total, count), np.int32), np.empty((total, count), np.uint32)
    # Ties are common. Broken by position, they would make the first examples everyone's neighbours.
    shuffled = np.random.default_rng(0).permutation(total)
    step = max(1, _CELLS_AT_ONCE // total)
    for start in range(0, total, step):
        found = costs(part := slice(start, start + step))
        order = found.astype(np.uint64) << np.uint64(32)
        order |= (shuffled ^ shuffled[part, None]).view(np.uint64)
        best = order.argpartition(count - 1, axis=1)[:, :count]
        rows[part] = np.take_along_axis(best, np.take_along_axis(order, best, 1).argsort(1), 1)
        lowest[part] = np.take_along_axis(found, rows[part], 1)
    return rows, lowest


def _cached(prompts: Sequence[Words], count: int) -> tuple[np.ndarray, np.ndarray]:
    def search() -> dict[str, np.ndarray]:
        log.info("Finding the %d nearest neighbours of %s examples.", count, f"{len(prompts):,}")
        rows, distances = nearest(prompts, count)
        return {"rows": rows, "distances": distances}

    found = cached_arrays("neighbours", [_CACHE_VERSION, count, prompts], search)
    return found["rows"], found["distances"]
