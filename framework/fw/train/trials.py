"""A trainer's part in a dry run that does more than set it up. Nothing of it is saved."""

import logging
from itertools import islice, repeat
from typing import Any

from fw.config import UserError
from fw.core import Batch, Episode
from fw.core.scores.direction import not_finite
from fw.evaluation.scoring import dry_run, score
from fw.models.base import HuggingFaceModel
from fw.tracking.console import format_values
from fw.train.loop import Loop
from fw.train.training import MAIN

log = logging.getLogger(__name__)

_STEPS_SEARCHED = 2000


def try_step(loop: Loop) -> None:
    """For `fw check --step`: one step and one evaluation."""
    loop.train_mode()
    with loop.callbacks.around_stage():
        loop.take_step()
        loop.training.model.eval()
        window = loop.averages.pop().items()
        record = {name: each[0] for name, each in window if not name.endswith("/grad_norm")}
        with loop.callbacks.around_evaluation():
            record |= score(loop.state.evaluators, loop.context)
    log.info("%s: one step.  %s", loop.context.id, format_values(record))
    if lost := not_finite(record):
        raise UserError(f"after one step, {lost[0]} is not finite. Check the loss and the data.")


def try_heaviest_step(loop: Loop) -> None:
    """For `fw estimate`: the step that needs most memory, on a model without values."""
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
    assert loop.state.algorithm is not None
    loop.train_mode()
    for step in range(min(training.max_steps, 2)):  # the first has no optimizer state yet
        loop.state.algorithm.step(step, data)
    model.eval()
    dry_run(loop.state.evaluators, loop.context)  # again, now that the optimizer has its state
