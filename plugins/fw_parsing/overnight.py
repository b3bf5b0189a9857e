"""Overnight (Wang, Berant and Liang, 2015): its files, and exact match by domain."""

from collections.abc import Sequence
from itertools import chain, islice
from pathlib import Path

from fw import register
from fw.config import Count, Natural
from fw.core import Context
from fw.evaluation import DecodingEvaluator
from fw_parsing.common import Pair, Pairs, percentages, read_tsv, text_of


@register("dataset", "overnight")
class Overnight(Pairs):
    """Overnight files: question, logical form and domain, separated by tabs.

    `limit` keeps the first rows of each file, and `skip` leaves them out, to make a split.

    Args:
        paths: The published files, one for each domain.
        limit: Only this many of the first rows of each file are kept.
        skip: This many of the first rows of each file are left out.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        limit: Count | None = None,
        skip: Natural = 0,
        encoding: str | None = None,
        quotes: bool | None = None,
        max_length: Count | None = None,
    ) -> None:
        columns = ["question", "form", "domain"]
        files = (read_tsv(path, columns, quotes, encoding) for path in paths)
        pairs = (
            Pair(
                text_of(row, "question"),
                text_of(row, "form"),
                text_of(row, "domain").removeprefix("overnight-"),
            )
            for row in chain(*(islice(islice(rows, skip, None), limit) for rows in files))
        )
        super().__init__(pairs, max_length)


def _normalize_spaces(form: str) -> str:
    return " ".join(form.split()).replace("! ", "!")


@register("evaluator", "overnight")
class OvernightAccuracy(DecodingEvaluator):
    """The percentage of logical forms that match exactly, overall and by domain.

    This is stricter than the published measure, which executes them.
    """

    @property
    def scores(self) -> list[str]:
        return [f"{self.prefix}/exact_match"]

    def __call__(self, context: Context) -> dict[str, float]:
        marks = [
            (
                _normalize_spaces(output) == _normalize_spaces(each.target_text),
                [each.domain] if each.domain else [],
            )
            for each, output in self.predict(context)
        ]
        return percentages(self.scores[0], marks)
