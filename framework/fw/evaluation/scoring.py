"""Running evaluators without leaving a trace on training."""

import inspect
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from fw.config import UserError
from fw.core import Context, Evaluator, derive_seed
from fw.core.abilities import DryRunnable, Rehearsable
from fw.core.runtime.randomness import private_random
from fw.evaluation.batch_decoding import JOURNAL


def score_names(evaluators: Iterable[Evaluator]) -> list[str]:
    names = [name for evaluator in evaluators for name in evaluator.scores]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UserError(
            f'two of them report "{repeated[0]}". Remove or relabel one.', ".evaluators"
        )
    return names


def check_label(label: str | None) -> None:
    if label is not None and not re.fullmatch(r"\w[\w-]*", label):
        raise UserError("it becomes part of a file name. Use letters, digits, _ and -.", ".label")


def predictions_file(context: Context, label: str) -> Path:
    return context.folder / "predictions" / f"{label}-step-{context.step:08d}.jsonl"


def score(evaluators: Iterable[Evaluator], context: Context) -> dict[str, float]:
    scores: dict[str, float] = {}
    for evaluator in evaluators:
        with evaluation_mode(context):
            scores |= {name: float(value) for name, value in evaluator(context).items()}
    if context.runtime.ranks.is_main:
        for journal in context.folder.glob(f"predictions/*{JOURNAL}"):
            journal.unlink()
    # All ranks must draw the same conclusions, whatever an evaluator does.
    return context.runtime.ranks.gather(scores)[0]


def dry_run(evaluators: Iterable[Evaluator], context: Context) -> None:
    for evaluator in evaluators:
        with evaluation_mode(context):
            # The old name goes first, since an evaluator may have an argument called dry_run.
            if isinstance(evaluator, Rehearsable):
                evaluator.rehearse(context)
            elif isinstance(evaluator, DryRunnable) and inspect.ismethod(evaluator.dry_run):
                evaluator.dry_run(context)


rehearse = dry_run


@contextmanager
def evaluation_mode(context: Context) -> Iterator[None]:
    seed = derive_seed(context.seeds.model, "evaluation")
    with without_training(context.model), private_random(context.runtime.device, seed):
        yield


@contextmanager
def without_training(model: torch.nn.Module) -> Iterator[None]:
    """With dropout and gradients off."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training
