"""Scoring a model's outputs with an oracle."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain, compress
from statistics import fmean

import attrs

from fw import Batch, Example, Lazy, UserError, register
from fw.config import import_extra
from fw.core import Context, Metric, write_bytes
from fw.data import micro_batches
from fw.evaluation import GenerationEvaluator, Output, mean_score
from fw_dinado.judging import Oracle, Sample, in_batches, judge
from fw_dinado.words import covered


@register("evaluator", "oracle")
@attrs.frozen(kw_only=True)
class OracleEvaluator(GenerationEvaluator):
    """As `generation`, with the percentage of outputs that end and that the oracle accepts.

    `coverage` adds the percentage of all the prompts' concepts that were used. `likelihood` adds
    the loss on those of the data's own targets that the oracle accepts. The outputs are also
    written as text, one to a line.
    """

    oracle: Lazy[Oracle]
    """What accepts or rejects each output."""
    coverage: bool = False
    """Whether to report the percentage of the prompts' concepts that the outputs use."""
    likelihood: bool = False
    """Whether to report the loss of those targets of the data that the oracle accepts."""
    metrics: Sequence[Lazy[Metric]] | Mapping[str, Lazy[Metric]] = ()

    @property
    def scores(self) -> list[str]:
        own = ["success", "success_error"]
        if self.coverage:
            own.append("coverage")
        if self.likelihood:
            own.append("accepted_loss")
        return [*(f"{self.prefix}/{name}" for name in own), *super().scores]

    def dry_run(self, context: Context) -> None:
        super().dry_run(context)
        self.oracle.build()
        if self.likelihood:
            self._accepted_targets(context)
        if self.coverage:
            import_extra("lemminflect", "dinado")

    def score(self, context: Context, outputs: Sequence[Output]) -> dict[str, float]:
        runtime, lines = context.runtime, self._lines(context, outputs)
        runtime.ranks.on_main(lambda: write_bytes(self.file(context).with_suffix(".txt"), lines))
        ended = [Sample(o.prompt.text, o.text, o.prompt.origin) for o in outputs if o.finished]
        verdicts = iter(self._verdicts(context, ended))
        success = mean_score([100 * (each.finished and next(verdicts)) for each in outputs])
        own = {
            "success": success,
            "success_error": math.sqrt(success * (100 - success) / len(outputs)),
        }
        if self.coverage:
            used = [covered(each.prompt.text, each.text) for each in outputs]
            own["coverage"] = mean_score(
                [100 * fmean(each or [0]) for each in used], list(map(len, used))
            )
        if self.likelihood:
            own["accepted_loss"] = self._accepted_loss(context)
        named = {f"{self.prefix}/{name}": value for name, value in own.items()}
        return named | super().score(context, outputs)

    def _verdicts(self, context: Context, samples: Sequence[Sample]) -> list[bool]:
        ask = partial(judge, self.oracle.build(), device=context.runtime.device)
        return list(chain(*context.runtime.share_out(ask, in_batches(samples))))

    def _accepted_targets(self, context: Context) -> list[Example]:
        turns = chain(*map(context.model.text.turns, context.examples(self.data)))
        examples = [each for each in turns if each.target_text]
        samples = [Sample(each.prompt_text, each.target_text, each.where) for each in examples]
        if accepted := list(compress(examples, self._verdicts(context, samples))):
            return accepted
        raise UserError(
            f"data.{self.data} has no target that the oracle accepts. "
            "Set the evaluator's likelihood to false.",
            ".likelihood",
        )

    def _accepted_loss(self, context: Context) -> float:
        """Nats a token. A perfectly steered model gives the other targets no chance at all."""
        examples, runtime = self._accepted_targets(context), context.runtime

        def nats(some: Sequence[Example]) -> float:
            with runtime.autocast():
                return -float(context.model.target_log_probs(Batch(some, runtime.device)).sum())

        batches = micro_batches(examples, context.batch_size)
        return sum(runtime.share_out(nats, batches)) / sum(each.scored for each in examples)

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
