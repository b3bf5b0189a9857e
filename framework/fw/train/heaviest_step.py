"""Taking the step that needs most memory, on a model without values, for `fw estimate`."""

from itertools import islice, repeat
from typing import Any

from fw.core import Batch, Episode
from fw.models.hugging_face import HuggingFaceModel
from fw.train.loop import Loop
from fw.train.parallel.blocks import wrapped_blocks
from fw.train.training import MAIN

_STEPS_SEARCHED = 2000


def try_heaviest_step(loop: Loop) -> None:
    training, model = loop.training, loop.training.model
    is_padded = isinstance(model, HuggingFaceModel) and not model.packed

    def tokens(part: Any) -> int:
        if isinstance(part, Batch):
            lengths = list(map(len, part.examples))
            return max(lengths) * len(lengths) if is_padded else sum(lengths)
        if isinstance(part, Episode):
            return tokens(part.inner) + tokens(part.outer)
        return max(map(tokens, part), default=0) if isinstance(part, list | tuple) else 0

    heaviest = max(
        islice(training.data[MAIN], min(training.max_steps, _STEPS_SEARCHED)), key=tokens
    )
    if isinstance(heaviest, list):  # from the second pass on, the gradients are there already
        heaviest = sorted(heaviest, key=tokens)[-2:]
    data = {**training.data, MAIN: repeat(heaviest)}
    with wrapped_blocks(
        training._train_mode(), loop.settings.activation_checkpointing, compile=False
    ):
        for step in range(min(training.max_steps, 2)):  # the first has no optimizer state yet
            loop.algorithm.step(step, data)
    model.eval()
