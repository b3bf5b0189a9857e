"""Exporting a saved model."""

import logging
import os
from pathlib import Path
from typing import Literal

from fw.base.errors import suggest
from fw.config import UserError
from fw.core.model import NotExportable
from fw.core.runs import storage
from fw.core.runs.checkpoints import Choice
from fw.core.runs.stored_models import write_model
from fw.models import load_model
from fw.tracking.console import show_messages

log = logging.getLogger(__name__)

FORMATS = ("transformers", "peft", "fw")
_MARKS_OF_AN_EXPORT = ("config.json", "adapter_config.json", "model.json")


def export(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    stage: str | None = None,
    checkpoint: Choice = "last",
    format: Literal["transformers", "peft", "fw"] = "transformers",
) -> Path:
    """Write a checkpoint for plain `transformers`, or for `peft`, or in fw's own format.

    A model that `transformers` cannot load is written in fw's format, with a warning.
    """
    show_messages()
    if format not in FORMATS:
        raise UserError(f'unknown format "{format}". {suggest(format, FORMATS)}', "--format")
    target = Path(out).expanduser().resolve()
    if in_the_way := [parent for parent in target.parents if parent.is_file()]:
        raise UserError(f"{in_the_way[0]} is a file, so it cannot hold a folder.", "--out")
    if target.is_file() or any(file.name != storage.PARTIAL for file in target.glob("*")):
        raise UserError(f"{out} is not empty. Name a new folder.", "--out")
    model = load_model(run, stage, checkpoint)
    if target.exists():
        writing = storage.filling_folder(target, last=_MARKS_OF_AN_EXPORT)
    else:
        writing = storage.atomic_folder(target, replace=False)
    with writing as partial:
        try:
            if format == "fw":
                write_model(partial, model)
            else:
                model.export(partial, format)
        except NotExportable as reason:
            if format != "transformers":
                raise
            write_model(partial, model)
            log.warning(
                "Plain transformers cannot load this model: %s. So %s is in fw's own format, for "
                "fw generate, fw.load_model, or model: { name: 'saved', run: '%s' }.",
                reason,
                out,
                out,
            )
    return target
