"""Scoring what a model writes."""

import re
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import attrs

from fw.config import Count, DataKey, Lazy, UserError, register
from fw.config.errors import located
from fw.core import Context, Decoder, Metric
from fw.evaluation.generating import BATCH_SIZE, Generation, Outputs


@register("evaluator", "generation")
@attrs.frozen(kw_only=True)
class GenerationEvaluator:
    """Decodes each distinct prompt, scores the outputs against all its targets, and saves them.

    Scores are named `<label>/<metric>`. The label defaults to the data key, and `metrics` may be
    an object whose keys name them.
    """

    metrics: Sequence[Lazy[Metric]] | Mapping[str, Lazy[Metric]]
    data: DataKey = DataKey("val")
    decoder: Lazy[Decoder] = Lazy("decoder", "greedy")
    label: str | None = None
    batch_size: Count = BATCH_SIZE

    def __attrs_post_init__(self) -> None:
        if not self.metrics or len(self._named_metrics()) < len(self.metrics):
            example = "{ cased: 'bleu', uncased: { name: 'bleu', lowercase: true } }"
            raise UserError(
                f"give one or more, each with a name of its own: {example}.", ".metrics"
            )
        if self.label is not None and not re.fullmatch(r"\w[\w-]*", self.label):
            raise UserError(
                "it becomes part of a file name. Use letters, digits, _ and -.", ".label"
            )

    @property
    def scores(self) -> list[str]:
        return [f"{self.label or self.data}/{name}" for name in self._named_metrics()]

    def rehearse(self, context: Context) -> None:
        Generation.over(context, self.data, self.decoder, self.batch_size).rehearse()
        for metric in self._named_metrics().values():
            metric.build()

    def __call__(self, context: Context) -> dict[str, float]:
        label = self.label or self.data
        file = context.folder / "predictions" / f"{label}-step-{context.step:08d}.jsonl"
        generation = Generation.over(context, self.data, self.decoder, self.batch_size)

        def rows(groups: Outputs) -> list[dict[str, Any]]:
            return [o.row() | {"references": o.prompt.references} for o in chain(*groups)]

        # The journal stays until every evaluator is through, in case a later one is interrupted.
        outputs = list(chain(*generation.write(label, file, rows, keep_journal=True)))
        predictions = [output.text.strip() for output in outputs]
        references = [[text.strip() for text in output.prompt.references] for output in outputs]
        scores = {}
        for name, metric in zip(self.scores, self._named_metrics().values(), strict=True):
            with located(metric.place):
                scores[name] = metric.build()(predictions, references)
        return scores

    def _named_metrics(self) -> Mapping[str, Lazy[Metric]]:
        if isinstance(self.metrics, Mapping):
            return self.metrics
        return {metric.component.name: metric for metric in self.metrics}
