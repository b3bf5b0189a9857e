"""Starting from a model that a run saved."""

import os
from pathlib import Path

from fw.config import THIS_RUN, RunFolder, UserError, register
from fw.core import Model, Run
from fw.core.checkpoints import Choice
from fw.core.model import read_model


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
    return load_model(run, stage, checkpoint)
