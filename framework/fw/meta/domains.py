"""Episodes across domains (Wang et al., 2021). Here, not in `fw.data`, as it may load a model."""

from collections import defaultdict

import attrs
import numpy as np
import torch

from fw.config import Count, HubName, Positive, UserError, located, register
from fw.data.schedulers.episodes import EpisodeCursor, draw_by_score
from fw.data.schedulers.feed import Feed, Stream
from fw.models import PretrainedEncoder


@attrs.frozen
class Similarity:
    """p ∝ exp(cos / temperature), for the cosine of two names under a pretrained encoder."""

    pretrained: HubName
    """The encoder that reads the domains' names."""
    revision: str | None = None
    """The branch, tag or commit of that encoder."""
    temperature: Positive = 0.8
    """A domain's chance is proportional to exp(cosine / temperature)."""

    def vectors(self, names: list[str]) -> np.ndarray:
        encoder = PretrainedEncoder(self.pretrained, self.revision).eval()
        vectors = encoder.embed([name.replace("_", " ") for name in names])
        return torch.nn.functional.normalize(vectors.double()).numpy()


@register("data_scheduler", "domain")
class DomainEpisodes(EpisodeCursor):
    """The inner batch comes from a random domain, and each outer batch from another one.

    Domains count equally, whatever their size. The others are drawn uniformly, or by the
    `similarity` of their names. With `same_domain`, the whole episode comes from one.

    Args:
        similarity: If it is given, domains whose names are similar are drawn together more often.
        same_domain: Whether the outer batches come from the inner batch's own domain.
    """

    def __init__(
        self,
        feed: Feed,
        outer_batches: Count = 1,
        similarity: Similarity | None = None,
        same_domain: bool = False,
    ) -> None:
        super().__init__(feed)
        self._outer_batches, self._same_domain = outer_batches, same_domain
        if similarity and same_domain:
            raise UserError("with same_domain there is no other to choose. Remove one of them.")
        members: dict[str, list[int]] = defaultdict(list)
        for row, example in enumerate(feed.examples):
            if example.domain is None:
                raise UserError(
                    f"example {row + 1} has no domain. For a table, name its column, "
                    "as in domain: '{topic}'."
                )
            members[example.domain].append(row)
        names = sorted(members)
        if not same_domain and len(names) <= outer_batches:
            raise UserError(
                f"an episode needs {outer_batches + 1} different domains, and the data has "
                f"{len(names)}: {', '.join(names)}. Lower outer_batches, add domains, or use the "
                "scheduler 'random'."
            )
        self._streams = [Stream(feed, members[n], feed.batch_size, "domain", n) for n in names]
        self._vectors, self._temperature = np.zeros((len(names), 1)), 1.0
        if similarity:
            with located(".similarity"):
                self._vectors = feed.runtime.ranks.on_main(lambda: similarity.vectors(names))
            self._temperature = similarity.temperature
        self._drawn, self._batches_taken = 0, [0] * len(names)

    @property
    def episodes_per_epoch(self) -> float:
        return sum(each.batches_per_epoch for each in self._streams) / (1 + self._outer_batches)

    def rows(self, number: int) -> list[list[int]]:
        # Where a domain's stream stands depends on the earlier episodes, so a resume recounts them.
        if number < self._drawn:
            self._drawn, self._batches_taken = 0, [0] * len(self._streams)
        while self._drawn <= number:
            taken = []
            for domain in self._domains(self._drawn):
                taken.append((domain, self._batches_taken[domain]))
                self._batches_taken[domain] += 1
            self._drawn += 1
        return [self._streams[domain].batch(index) for domain, index in taken]

    def _domains(self, number: int) -> list[int]:
        generator = self.feed.random("domains", number)
        inner = int(generator.integers(len(self._streams)))
        if self._same_domain:
            return [inner] * (1 + self._outer_batches)
        scores = self._vectors @ self._vectors[inner] / self._temperature
        scores[inner] = -np.inf
        return [inner, *draw_by_score(generator, scores, self._outer_batches).tolist()]
