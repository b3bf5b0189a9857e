"""Running evaluators without leaving a trace on training."""

from collections.abc import Iterable

import torch

from fw.config import UserError
from fw.core import Context, Evaluator, derive_seed
from fw.core.randomness import private_random


def score_names(evaluators: Iterable[Evaluator]) -> list[str]:
    names = [name for evaluator in evaluators for name in evaluator.scores]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UserError(
            f'two of them report "{repeated[0]}". Remove or relabel one.', ".evaluators"
        )
    return names


def score(evaluators: Iterable[Evaluator], context: Context) -> dict[str, float]:
    modes = {module: module.training for module in context.model.modules()}
    context.model.eval()
    scores: dict[str, float] = {}
    try:
        for evaluator in evaluators:
            seed = derive_seed(context.seeds.model, "evaluation")
            with torch.no_grad(), private_random(context.runtime.device, seed):
                scores |= {name: float(value) for name, value in evaluator(context).items()}
    finally:
        for module, training in modes.items():
            module.training = training
    # All ranks must draw the same conclusions, whatever an evaluator does.
    return context.runtime.ranks.gather(scores)[0]
