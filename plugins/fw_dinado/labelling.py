"""The stage that labels samples with an oracle, and the data set that reads the result."""

from collections.abc import Sequence
from functools import partial
from itertools import chain, cycle, islice
from typing import Any

import attrs

from fw import Example, Lazy, Model, Stage, StageContext, UserError, register
from fw.config import THIS_RUN, DataKey, Fraction, RunFolder
from fw.stages import Generated
from fw_dinado.judging import Oracle, Sample, in_batches, judge


@register("stage", "label")
@attrs.frozen(kw_only=True)
class Label(Stage):
    """Labels the finished samples in `data`, and the targets in `references`, with the oracle.

    Later stages name this stage's id as their data.
    """

    data: DataKey
    """The samples, as a `generate` stage wrote them."""
    oracle: Lazy[Oracle]
    """What accepts or rejects each text."""
    references: DataKey | None = None
    """A data set whose own targets are labelled too."""
    max_unfinished: Fraction = 0.1
    """The share of the samples that may have no end, and so be dropped. More are an error."""

    output_dataset = "labelled"
    keeps_shape = True
    only_reads_model = True

    def dry_run(self, context: StageContext) -> bool:
        self.oracle.build()
        return True

    def run(self, context: StageContext) -> dict[str, Any]:
        oracle = self.oracle.build()
        samples, dropped = _labelled(context, self.data, oracle, "sample")
        accepted = sum(each.extra["label"] for each in samples)
        self._require_ends(len(samples), dropped)
        self._require_both_answers(samples, accepted)
        scores = {"samples": len(samples), "dropped": dropped, "accepted": accepted}
        if self.references:
            known, dropped = _labelled(context, self.references, oracle, "reference")
            accepted = sum(each.extra["label"] for each in known)
            scores |= {"references": len(known), "references_accepted": accepted}
            scores["references_dropped"] = dropped
            samples += known
        Generated.write(context, samples)
        return scores

    def _require_ends(self, ended: int, dropped: int) -> None:
        """`success` counts a text without an end as a failure, but training never sees one."""
        advice = (
            "Raise the sampler's max_new_tokens, or first fine-tune the model on texts that end."
        )
        if not ended:
            raise UserError(
                f"none of the {dropped} samples ended, so there is nothing to label. {advice}"
            )
        if dropped > self.max_unfinished * (ended + dropped):
            raise UserError(
                f"{dropped} of {ended + dropped} samples have no end, so steering would learn "
                f"nothing of them. {advice} To drop them, raise this share.",
                ".max_unfinished",
            )

    def _require_both_answers(self, samples: Sequence[Example], accepted: int) -> None:
        if accepted not in (0, len(samples)):
            return
        if accepted:
            what = f"all {accepted} samples, so the model needs no steering"
            advice = "Make it stricter"
        else:
            what = f"none of the {len(samples)} samples, so none shows the way"
            advice = "Loosen it"
        first = samples[0]
        raise UserError(
            f"it accepts {what}. The first is {first.target_text!r}, for {first.prompt_text!r}. "
            f"{advice} and run the same command, which reuses the samples; or draw more of them.",
            ".oracle",
        )


def _labelled(
    context: StageContext, key: str, oracle: Oracle, source: str
) -> tuple[list[Example], int]:
    """Also returns how many were dropped, since a text without an end has no verdict."""
    ends, runtime = context.model.stop_tokens(), context.runtime
    turns = chain(*map(context.model.text.turns, context.examples(key)))
    given = {
        number: each
        for number, each in enumerate(turns, 1)
        if source == "sample" or each.target_text
    }
    whole = {number: each for number, each in given.items() if each.target[-1] in ends}
    asked = [
        Sample(each.prompt_text, each.target_text, f"data.{key}, example {number}")
        for number, each in whole.items()
    ]
    verdicts = runtime.share_out(partial(judge, oracle, device=runtime.device), in_batches(asked))
    labelled = [
        attrs.evolve(each, extra={"label": verdict, "source": source})
        for each, verdict in zip(whole.values(), chain(*verdicts), strict=True)
    ]
    return labelled, len(given) - len(whole)


@register("dataset", "labelled")
class Labelled(Generated):
    """The output of a `label` stage, of this run or another.

    `balanced` repeats the rows of the rarer label, until both are as many. `accepted_only` then
    repeats the accepted rows to the size of the whole, so that an epoch is as long.

    Args:
        balanced: Whether the rows of the rarer label are repeated, until both labels are as
            frequent.
        accepted_only: Whether only the accepted rows are kept, and repeated to the size of the
            whole.
    """

    def __init__(
        self,
        stage: str,
        run: RunFolder = THIS_RUN,
        balanced: bool = False,
        accepted_only: bool = False,
    ) -> None:
        super().__init__(stage, run)
        if "label" not in self.rows[0]:
            raise UserError(f'the outputs of "{stage}" have no labels. Name a label stage.')
        self.balanced, self.accepted_only = balanced, accepted_only

    def examples(self, model: Model) -> list[Example]:
        examples = super().examples(model)
        accepted = [each for each in examples if each.extra["label"]]
        if self.balanced:
            rejected = [each for each in examples if not each.extra["label"]]
            size = max(len(accepted), len(rejected))
            examples = _repeated(accepted, size) + _repeated(rejected, size)
        return _repeated(accepted, len(examples)) if self.accepted_only else examples


def _repeated(examples: Sequence[Example], size: int) -> list[Example]:
    return list(islice(cycle(examples), size))
