"""Using a saved run: scoring a checkpoint, and exporting it."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fw.config import Lazy, UserError
from fw.config.construct import canonical
from fw.config.errors import suggest
from fw.config.paths import SearchPath
from fw.config.signature import parameters
from fw.core import Context, Dataset, Evaluator, Example, Run, Runtime, storage
from fw.core.checkpoints import Choice
from fw.core.randomness import Seeds, private_random
from fw.core.runtime import choose_device
from fw.evaluation import score
from fw.tracking.console import show_messages
from fw.train.datasets import Datasets
from fw.train.plan import data_references, stage_configs

log = logging.getLogger(__name__)

RunLike = Run | str | os.PathLike[str]


def _open(run: RunLike) -> Run:
    show_messages()
    return run if isinstance(run, Run) else Run(run)


def evaluate(
    run: RunLike,
    data: str | None = None,
    stage: str | None = None,
    checkpoint: Choice = "last",
    device: str = "auto",
) -> dict[str, float]:
    """Score a checkpoint with its stage's evaluators (default: loss), on `data` if given."""
    run = _open(run)
    folder, config = run.stage(stage), run.config
    chosen = folder.checkpoints.choose(checkpoint)
    search = SearchPath(tuple(map(Path, run.info["search"])))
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
    named = (config.get("data") or {}).items()
    datasets = Datasets(
        {key: Lazy[Dataset]("dataset", c, f"data.{key}", search) for key, c in named}
    )
    for key in (reference.value for reference in data_references(evaluators)):
        if key not in datasets.configs:
            raise UserError(
                f'the run has no data set "{key}". {suggest(key, datasets.configs)}', "--data"
            )
        datasets.read([key])

    def examples(key: str) -> Sequence[Example]:
        with private_random(runtime.device, seeds.data):
            encoded = datasets.encode(key, model)
        then = folder.record["data"].get(key)
        if then and then["tokens_sha256"] != datasets.describe(key, encoded)["tokens_sha256"]:
            log.warning("data.%s has changed since this run used it.", key)
        return encoded

    recorded: dict[str, Any] = folder.record["settings"]
    runtime, seeds = (
        Runtime(choose_device(device), recorded["precision"]),
        Seeds(**recorded["seed"]),
    )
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
    run: RunLike, out: str | os.PathLike[str], stage: str | None = None, checkpoint: Choice = "last"
) -> Path:
    """Write a checkpoint as a folder that plain `transformers` loads."""
    target = Path(out).expanduser().resolve()
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise UserError(f"{out} is not empty. Name a new folder.", "--out")
    model = _open(run).load_model(stage, checkpoint)
    with storage.folder_written_aside(target) as aside:
        model.export(aside)
    return target
