"""Scoring a checkpoint of a saved run."""

import logging
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fw.base.errors import suggest
from fw.base.paths import SearchPath
from fw.config import Lazy, UserError
from fw.core import Context, Dataset, Evaluator, Example, Run, Runtime
from fw.core.runs import storage
from fw.core.runs.checkpoints import Choice
from fw.core.runtime.randomness import Seeds
from fw.evaluation import score
from fw.experiment.data_loading import Datasets
from fw.experiment.plan import check_name, data_references, stage_configs
from fw.tracking.console import show_messages

log = logging.getLogger(__name__)


def evaluate(
    run: str | os.PathLike[str],
    data: str | None = None,
    *,
    stage: str | None = None,
    checkpoint: Choice = "last",
    device: str = "auto",
    task: str | None = None,
) -> dict[str, float]:
    """Score a checkpoint with the run's evaluators (default: loss), on `data` if given.

    With `task`, a model that has tasks treats every example as that one's.
    """
    show_messages()
    run = Run(run)
    folder, config = run.stage(stage, checkpoint), run.config
    chosen = run.checkpoint(stage, checkpoint)
    search = SearchPath.recorded(run.info.get("search", []), run.path)
    settings = {each["id"]: (place, each) for place, each in stage_configs(config)}
    ids = [folder.id] if stage else _stages_of_last_model(run)
    if unknown := [id_ for id_ in ids if id_ not in settings]:
        raise storage.damaged(run.path / "config.json", f'it has no stage "{unknown[0]}"')
    has_val = bool((config.get("data") or {}).get("val"))
    evaluators = _choose_evaluators([settings[id_] for id_ in ids], data, has_val, search)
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
        check_name(key, "data")
        datasets.read([key])

    def examples(key: str) -> Sequence[Example]:
        encoded = datasets.encode(key, model)
        then = folder.record["data"].get(key)
        if then and then["tokens_sha256"] != datasets.describe(key)["tokens_sha256"]:
            log.warning("data.%s has changed since this run used it.", key)
        return encoded

    runtime = Runtime.start(device, recorded["precision"])
    model = chosen.load_model().to(runtime.device)
    outputs_folder = run.path / "eval" / folder.id
    if not os.access(run.path, os.W_OK):
        outputs_folder = Path(tempfile.mkdtemp(prefix="fw-eval-"))
        log.info("The run is read-only, so any predictions go to %s.", outputs_folder)
    context = Context(
        model=model,
        examples=examples,
        data_keys=datasets.configs.keys(),
        folder=outputs_folder,
        runtime=runtime,
        seeds=seeds.for_stage(folder.id),
        step=chosen.step,
    )
    _, own = settings[ids[0]]
    if size := own.get("micro_batch_size") or own.get("batch_size"):
        context.batch_size = size
    with model.on_task(task):
        return {"step": chosen.step, **score([each.build() for each in evaluators], context)}


def _stages_of_last_model(run: Run) -> list[str]:
    """The last stage that trained, and those after it, whose evaluators all score its model."""
    ids = [stage.id for stage in run.stages()]
    return ids[ids.index(run.stage(checkpoint="best").id) :]


def _choose_evaluators(
    stages: Sequence[tuple[str, dict[str, Any]]],
    data: str | None,
    has_val: bool,
    search: SearchPath,
) -> list[Lazy[Evaluator]]:
    """With `data`, those that score that set. If none does, all are pointed at it."""
    found = [
        Lazy[Evaluator]("evaluator", config, f"{place}.evaluators.{number}", search)
        for place, stage in stages
        for number, config in enumerate(stage.get("evaluators") or [])
    ]
    if not found or (has_val and not stages[0][1].get("evaluators")):
        found.insert(0, Lazy("evaluator", "loss"))
    if data:
        own = [each for each in found if data in [r.value for r in data_references(each)]]
        # A label names the set that it was written for.
        found = own or [
            each.replace(data=data, **({"label": None} if "label" in each.config else {}))
            for each in found
            if "data" in each.call.defaults
        ]
        if not found:
            raise UserError("none of the run's evaluators takes a data set.", "--data")
    chosen: dict[str, Lazy[Evaluator]] = {}
    for each in found:
        names = each.build().scores
        if taken := [name for name in names if name in chosen]:
            log.info(
                "Leaving out %s, since %s reports %s.", each.place, chosen[taken[0]].place, taken[0]
            )
        else:
            chosen |= dict.fromkeys(names, each)
    return list(dict.fromkeys(chosen.values()))
