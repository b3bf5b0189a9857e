"""Scoring a model's outputs with an oracle."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain
from statistics import fmean

import attrs

from fw import Lazy, register
from fw.config import import_extra
from fw.core import Context, Metric, write_bytes
from fw.evaluation import GenerationEvaluator, Output
from fw_dinado.judging import Oracle, Sample, in_batches, judge
from fw_dinado.words import covered


@register("evaluator", "oracle")
@attrs.frozen(kw_only=True)
class OracleEvaluator(GenerationEvaluator):
    """As `generation`, with the percentage of outputs that end and that the oracle accepts.

    `coverage` adds the percentage of all the prompts' concepts that were used. The outputs are
    also written as text, one to a line.
    """

    oracle: Lazy[Oracle]
    coverage: bool = False
    metrics: Sequence[Lazy[Metric]] | Mapping[str, Lazy[Metric]] = ()

    @property
    def scores(self) -> list[str]:
        own = ["success", "success_error"]
        if self.coverage:
            own.append("coverage")
        return [*(f"{self.prefix}/{name}" for name in own), *super().scores]

    def dry_run(self, context: Context) -> None:
        super().dry_run(context)
        self.oracle.build()
        if self.coverage:
            import_extra("lemminflect", "dinado")

    def score(self, context: Context, outputs: Sequence[Output]) -> dict[str, float]:
        runtime, lines = context.runtime, self._lines(context, outputs)
        runtime.ranks.on_main(lambda: write_bytes(self.file(context).with_suffix(".txt"), lines))
        ended = [Sample(o.prompt.text, o.text, o.prompt.origin) for o in outputs if o.finished]
        ask = partial(judge, self.oracle.build(), device=runtime.device)
        success = sum(chain(*runtime.share_out(ask, in_batches(ended)))) / len(outputs)
        own = {
            "success": success,
            "success_error": math.sqrt(success * (1 - success) / len(outputs)),
        }
        if self.coverage:
            own["coverage"] = fmean(chain(*(covered(o.prompt.text, o.text) for o in outputs)))
        percentages = {f"{self.prefix}/{name}": 100 * value for name, value in own.items()}
        return percentages | super().score(context, outputs)

    def _lines(self, context: Context, outputs: Sequence[Output]) -> bytes:
        """In a file of prompts alone, a repeated prompt has its line again."""
        examples = context.examples(self.data)
        rows = [
            (row, " ".join(output.text.strip().splitlines()))
            for output in outputs
            for row in output.prompt.rows
            if row == output.prompt.rows[0] or not examples[row].target_text
        ]
        return "".join(f"{text}\n" for _, text in sorted(rows, key=lambda pair: pair[0])).encode()
