"""Sampling from the model that is being trained."""

from collections import defaultdict
from collections.abc import Sequence

import attrs

from fw.config import UserError
from fw.core import Batch, Decoder, Example, Model, Tokens, derive_seed
from fw.models.decoding.base import output_text


def sample(model: Model, decoder: Decoder, batch: Batch, seed: int) -> list[Sequence[Tokens]]:
    source = batch.source[0] if batch.source else ""
    by_task: dict[str | None, list[int]] = defaultdict(list)
    for place, example in enumerate(batch.examples):
        by_task[example.task].append(place)
    outputs: dict[int, Sequence[Tokens]] = {}
    for task, places in by_task.items():
        prompts = [_prompt(model, batch.examples[place]) for place in places]
        seeds = [derive_seed(seed, source, batch.rows[place]) for place in places]
        with model.on_task(task):
            outputs.update(zip(places, decoder(model, prompts, seeds), strict=True))
    return [outputs[place] for place in range(len(batch))]


def as_example(model: Model, decoder: Decoder, example: Example, output: Tokens) -> Example:
    if example.between:
        raise UserError(
            f"{example.where} has several replies, and a sample takes the place of one. "
            "Give its data set score: 'last' or 'none'."
        )
    text, finished = output_text(model, decoder, output, example.prompt_text)
    return attrs.evolve(
        example,
        prompt=_prompt(model, example),
        target=output,
        target_text=text,
        uncut_prompt=None,
        variants={},
        extra={**example.extra, "finished": finished},
    )


def _prompt(model: Model, example: Example) -> Tokens:
    """Uncut if it fits, since what is generated should not depend on the target."""
    for prompt in filter(None, (example.uncut_prompt, example.prompt)):
        if model.text.room_after(prompt) > 0:
            return prompt
    raise UserError(f"the prompt of {example.where} leaves no room to generate. Shorten it.")
