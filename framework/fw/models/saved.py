"""Starting from a model that a run saved."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from fw.config import THIS_RUN, RunFolder, UserError, register
from fw.core import Model, Run
from fw.core.runs.checkpoints import Choice
from fw.core.runs.stored_models import read_model
from fw.core.weights import structural_copy

Placeholders = Mapping[tuple[Path, str | None], Model]
"""By run and stage."""

_placeholders: ContextVar[Placeholders] = ContextVar("placeholders")


def load_model(
    path: str | os.PathLike[str], stage: str | None = None, checkpoint: Choice = "last"
) -> Model:
    """From a run, or from an export in fw's own format. On the CPU, with dropout off."""
    if not (Path(path) / "model.json").is_file():
        return Run(path).load_model(stage, checkpoint)
    if (stage, checkpoint) != (None, "last"):
        raise UserError(f"{path} holds one model, so it has no stage or checkpoint to choose.")
    return read_model(Path(path)).eval()


@register("model", "saved")
def saved(
    run: RunFolder = THIS_RUN, stage: str | None = None, checkpoint: Choice = "last"
) -> Model:
    """The model of an earlier `stage` of this run, of another `run`, or of an fw export."""
    if (placeholder := _placeholders.get({}).get((run, stage))) is not None:
        return structural_copy(placeholder)
    return load_model(run, stage, checkpoint)


@contextmanager
def using_placeholders(models: Placeholders) -> Iterator[None]:
    """In a dry run nothing is saved, so `saved` gives these untrained ones."""
    token = _placeholders.set(models)
    try:
        yield
    finally:
        _placeholders.reset(token)
