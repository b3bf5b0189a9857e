"""N-way K-shot episodes."""

import math
from collections import defaultdict

import attrs

from fw.config import Count, UserError, register
from fw.core import Batch, Episode, Example
from fw.core.labels import LabelModel
from fw.data.schedulers.episodes import EpisodeCursor
from fw.data.schedulers.feed import Feed

_WAYS = 5


@register("data_scheduler", "few_shot")
class FewShotEpisodes(EpisodeCursor):
    """Each episode has `ways` classes (default 5), with `shots` and `queries` examples of each.

    The classes are numbered anew, from 0. Examples that do not have one class each are grouped by
    their domain instead, and `ways` then defaults to 1.

    Args:
        ways: The number of classes, or of domains, in an episode.
        shots: The number of examples of each to adapt to.
        queries: The number of other examples of each by which the adapted model is judged.
    """

    def __init__(
        self, feed: Feed, ways: Count | None = None, shots: Count = 5, queries: Count = 5
    ) -> None:
        super().__init__(feed)
        self.shots, self.queries = shots, queries
        first, model = feed.examples[0], feed.model
        is_regression = isinstance(model, LabelModel) and model.regression
        by_class = not (first.target or is_regression) and isinstance(first.labels, int | str)
        self.ways = ways or (_WAYS if by_class else 1)
        self._ways = self.ways if by_class else None
        if self._ways == 1:
            raise UserError("one class leaves nothing to tell apart. Give 2 or more.", ".ways")
        members: dict[str, list[int]] = defaultdict(list)
        for row, example in enumerate(feed.examples):
            members[self._group(example)].append(row)
        self.groups = dict(sorted(members.items()))
        """The rows of each class or domain, by its name."""
        self._check_sizes("class" if by_class else "domain")

    @property
    def episodes_per_epoch(self) -> float:
        return math.ceil(len(self.feed.examples) / (self.ways * (self.shots + self.queries)))

    def rows(self, number: int) -> list[list[int]]:
        random, groups = self.feed.random("few_shot", number), list(self.groups.values())
        chosen = [
            random.choice(groups[group], self.shots + self.queries, replace=False).tolist()
            for group in random.choice(len(groups), self.ways, replace=False)
        ]
        support = [row for rows in chosen for row in rows[: self.shots]]
        return [support, [row for rows in chosen for row in rows[self.shots :]]]

    def episode(self, number: int) -> Episode:
        """The same on whichever rank asks for it, and whenever."""
        feed = attrs.evolve(self.feed, step=lambda: number)
        support, queries = (
            Batch(feed.draw(e), feed.runtime.device) for e in self._examples(number)
        )
        self.feed.tokens += feed.tokens
        return Episode(support, [queries], ways=self._ways)

    def _examples(self, number: int) -> list[list[Example]]:
        batches = super()._examples(number)
        if self._ways is None:
            return batches
        return [
            [attrs.evolve(example, labels=place // size) for place, example in enumerate(batch)]
            for batch, size in zip(batches, (self.shots, self.queries), strict=True)
        ]

    def _group(self, example: Example) -> str:
        if self._ways and isinstance(label := example.labels, int | str):
            model = self.feed.model
            return model.label_name(label) if isinstance(model, LabelModel) else str(label)
        if self._ways or example.domain is None:
            raise UserError(
                f"{example.where} has no class or domain to make episodes by. Name its column, "
                "as in label: '{intent}' for a classifier, and otherwise domain: '{topic}'."
            )
        return example.domain

    def _check_sizes(self, noun: str) -> None:
        needed = self.shots + self.queries
        for name, rows in self.groups.items():
            if len(rows) < needed:
                raise UserError(
                    f'the {noun} "{name}" has {len(rows)} examples, the first at '
                    f"{self.feed.examples[rows[0]].origin or f'row {rows[0] + 1}'}, and an episode "
                    f"takes {needed}. Add examples, remove the {noun}, or lower shots or queries."
                )
        if len(self.groups) < self.ways:
            raise UserError(
                f"an episode has {self.ways} ways, and data.{self.feed.key} has only "
                f"{len(self.groups)}: {', '.join(self.groups)}. Lower ways, or add more."
            )
