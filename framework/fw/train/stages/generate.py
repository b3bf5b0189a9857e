"""A stage that writes the model's outputs, and the data set that reads them back."""

import logging
from collections.abc import Collection, Iterator
from itertools import chain, islice
from typing import Any

import attrs

from fw.config import THIS_RUN, Count, DataKey, Lazy, RunFolder, UserError, register
from fw.core import Decoder, Example, Model, Run, Stage, StageContext
from fw.data.readers import read_rows
from fw.evaluation.generating import (
    BATCH_SIZE,
    Generation,
    Outputs,
    check_prompts,
    distinct_prompts,
)

log = logging.getLogger(__name__)

OUTPUTS = "outputs.jsonl"


@register("stage", "generate")
@attrs.frozen(kw_only=True)
class Generate(Stage):
    """Decodes each distinct prompt of `data`. Later stages name this stage's id as their data."""

    data: DataKey
    decoder: Lazy[Decoder] = Lazy("decoder", "greedy")
    batch_size: Count = BATCH_SIZE

    output_dataset = "generated"

    def adjustable(self) -> Collection[str]:
        return ("batch_size",)

    def rehearse(self, context: StageContext) -> bool:
        check_prompts(context.model, distinct_prompts(context, self.data))
        return True

    def run(self, context: StageContext) -> dict[str, Any]:
        prompts, file = distinct_prompts(context, self.data), context.folder / OUTPUTS
        generation = Generation(
            context.model,
            self.decoder,
            prompts,
            context.runtime,
            context.seeds.model,
            self.batch_size,
        )
        if not context.runtime.ranks.on_main(file.exists):
            generation.write(context.id, file, _rows)
        finished = [row.cells["finished"] for row in read_rows(file)]
        return {"prompts": len(prompts), "outputs": len(finished), "cut_off": finished.count(False)}


def _rows(groups: Outputs) -> Iterator[dict[str, Any]]:
    for output in chain(*groups):
        yield output.row() | {"prompt_tokens": output.prompt.tokens, "output_tokens": output.tokens}


@register("dataset", "generated")
class Generated:
    """The outputs of a `generate` stage, of this run or another, as the targets of their prompts.

    An output that was cut off has no end-of-text token.
    """

    def __init__(self, stage: str, run: RunFolder = THIS_RUN, limit: Count | None = None) -> None:
        file = Run(run).stage(stage).path / OUTPUTS
        if not file.exists():
            raise UserError(f'stage "{stage}" has no {OUTPUTS}. Name a finished generate stage.')
        self.rows = [row.cells for row in islice(read_rows(file), limit)]

    def examples(self, model: Model) -> list[Example]:
        text, rows = model.text, self.rows
        # The sampled ids are kept, because a text can be tokenised in more than one way.
        pairs = [(tuple(row["prompt_tokens"]), tuple(row["output_tokens"])) for row in rows]
        if not all(_means_the_same(row, model) for row in rows):
            log.info("The outputs came from a model with other tokens, and are tokenised again.")
            prompts = text.encode_prompts([row["prompt"] for row in rows])
            outputs = text.tokenize([row["output"] for row in rows])
            targets = [
                ids + (text.end,) * row["finished"] for ids, row in zip(outputs, rows, strict=True)
            ]
            pairs = list(zip(prompts, targets, strict=True))
        examples = (
            Example(*pair, row["prompt"], row["output"], extra={"finished": row["finished"]})
            for pair, row in zip(pairs, rows, strict=True)
        )
        return [text.fit(example, text.max_length) for example in examples]


def _means_the_same(row: Any, model: Model) -> bool:
    prompt, ids = tuple(row["prompt_tokens"]), row["output_tokens"]
    if row["finished"] and ids[-1] not in model.stop_tokens():
        return False
    if row["prompt"] and model.text.encode_prompts([row["prompt"]])[0][-1:] != prompt[-1:]:
        return False
    return bool(model.text.decode(ids[:-1] if row["finished"] else ids) == row["output"])
