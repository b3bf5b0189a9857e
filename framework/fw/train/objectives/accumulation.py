"""An objective's gradient over the micro-batches of one step."""

from collections import defaultdict
from collections.abc import Sequence

import torch

from fw.config import UserError
from fw.core import Batch, Objective
from fw.optim import Updater
from fw.train.parallel.engines import Engine


def accumulate(
    engine: Engine, updater: Updater, objective: Objective, batches: Sequence[Batch]
) -> dict[str, torch.Tensor | float]:
    """Each counts by its share: a mean of the micro-batches' means would favour short examples."""
    totals: dict[str, torch.Tensor | float] = defaultdict(float)
    for number, batch in enumerate(batches, 1):
        with engine.micro_batch(last=number == len(batches)):
            losses = engine.losses(batch, objective)
            engine.backward(updater, losses["loss"] * batch.share)
        for name, loss in losses.items():
            if not isinstance(loss, torch.Tensor):
                raise UserError(
                    f'its "{name}" is a {type(loss).__name__}. An objective returns tensors, '
                    "and an algorithm or an evaluator can log anything else.",
                    ".objective",
                )
            totals[name] += loss.detach() * batch.share
            if batch.source:
                key, weight = batch.source
                totals[f"{name}/{key}"] += loss.detach() * (batch.share / weight)
    return totals
