"""Using a saved run: scoring a checkpoint, and exporting it."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from fw.config import Lazy, UserError
from fw.config.construct import canonical
from fw.config.errors import suggest
from fw.config.paths import SearchPath
from fw.config.signature import parameters
from fw.core import Context, Dataset, Evaluator, Example, Run, Runtime, storage
from fw.core.checkpoints import Choice
from fw.core.model import NotExportable, write_model
from fw.core.randomness import Seeds
from fw.evaluation import score
from fw.models import load_model
from fw.tracking.console import show_messages
from fw.train.datasets import Datasets
from fw.train.plan import data_references, stage_configs

log = logging.getLogger(__name__)

FORMATS = ("transformers", "peft", "fw")


def evaluate(
    run: str | os.PathLike[str],
    data: str | None = None,
    stage: str | None = None,
    checkpoint: Choice = "last",
    device: str = "auto",
) -> dict[str, float]:
    """Score a checkpoint with its stage's evaluators (default: loss), on `data` if given."""
    show_messages()
    run = Run(run)
    folder, config = run.stage(stage, checkpoint), run.config
    chosen = run.checkpoint(stage, checkpoint)
    search = SearchPath.recorded(run.info["search"], run.path)
    place, settings = next(each for each in stage_configs(config) if each[1]["id"] == folder.id)

    configs = enumerate(settings.get("evaluators") or ["loss"])
    evaluators = [
        Lazy[Evaluator]("evaluator", c, f"{place}.evaluators.{n}", search) for n, c in configs
    ]
    if data:
        pointed = [
            e.replace(data=data) for e in evaluators if "data" in parameters(e.component.factory)
        ]
        evaluators = list({repr(canonical(each)): each for each in pointed}.values())
        if not evaluators:
            raise UserError(f'no evaluator of stage "{folder.id}" takes a data set.', "--data")
    # Stages record the data that they read, which includes the outputs of earlier stages.
    outputs = {
        key: used["config"] for each in run.stages() for key, used in each.record["data"].items()
    }
    named = (outputs | (config.get("data") or {})).items()
    recorded: dict[str, Any] = folder.record["settings"]
    seeds = Seeds(**recorded["seed"])
    lazies = {key: Lazy[Dataset]("dataset", c, f"data.{key}", search) for key, c in named if c}
    datasets = Datasets(lazies, seeds.data)
    for key in (reference.value for reference in data_references(evaluators)):
        if key not in lazies:
            raise UserError(
                f'the run has no data set "{key}"; --data names one. {suggest(key, lazies)}'
            )
        datasets.read([key])

    def examples(key: str) -> Sequence[Example]:
        encoded = datasets.encode(key, model)
        then = folder.record["data"].get(key)
        if then and then["tokens_sha256"] != datasets.describe(key, encoded)["tokens_sha256"]:
            log.warning("data.%s has changed since this run used it.", key)
        return encoded

    runtime = Runtime.start(device, recorded["precision"])
    model = chosen.load_model().to(runtime.device)
    context = Context(
        model=model,
        examples=examples,
        data_keys=datasets.configs.keys(),
        folder=run.path / "eval" / folder.id,
        runtime=runtime,
        seeds=seeds.for_stage(folder.id),
        step=chosen.step,
    )
    if size := settings.get("micro_batch_size") or settings.get("batch_size"):
        context.batch_size = size
    return {"step": chosen.step, **score([each.build() for each in evaluators], context)}


def export(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str],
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
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise UserError(f"{out} is not empty. Name a new folder.", "--out")
    model = load_model(run, stage, checkpoint)
    with storage.folder_written_aside(target) as aside:
        try:
            write_model(aside, model) if format == "fw" else model.export(aside, format)
        except NotExportable as reason:
            if format != "transformers":
                raise
            write_model(aside, model)
            log.warning(
                "Plain transformers cannot load this model: %s. So %s is in fw's own format, for "
                "fw generate, fw.load_model, or model: { name: 'saved', run: '%s' }.",
                *(reason, out, out),
            )
    return target
