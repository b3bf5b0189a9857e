"""Scoring a checkpoint of a saved run."""

import functools
import logging
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fw.api.evaluate_model import evaluate_model, given_dataset
from fw.api.evaluate_named import (
    EvaluatorConfig,
    keys_read,
    named_evaluators,
    pointed_at,
    score_named,
    without_interval,
)
from fw.api.inference import runtime_of, training_data
from fw.base.errors import suggest
from fw.base.paths import SearchPath
from fw.config import Lazy, UserError
from fw.config.secrets import restore
from fw.core import Context, Dataset, Evaluator, Example, Run
from fw.core.runs import storage
from fw.core.runs.checkpoints import Choice
from fw.core.runtime.devices import Precision
from fw.core.runtime.randomness import Seeds
from fw.core.text.prompting import parts_of
from fw.evaluation.defaults import default_evaluators, reported_scores
from fw.evaluation.scoring import score, score_names
from fw.experiment.data_loading import Datasets
from fw.experiment.lineage import Lineage
from fw.experiment.plan import check_name, data_references, stage_configs
from fw.experiment.resume import code_record
from fw.models.saved import is_run
from fw.tracking.console import show_messages
from fw.train.evaluators import trainer_evaluators, validates_objective
from fw.train.objectives.validation import ObjectiveScores

log = logging.getLogger(__name__)

_DEFAULT = "the default evaluator"
"""The place of the one that stands for it, until the model is loaded."""


def evaluate(
    run: str | os.PathLike[str],
    data: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    *,
    stage: str | None = None,
    checkpoint: Choice = None,
    device: str = "auto",
    task: str | None = None,
    precision: Precision | None = None,
    chat: bool | None = None,
    evaluator: EvaluatorConfig | Sequence[EvaluatorConfig] | None = None,
) -> dict[str, float]:
    """Score a checkpoint with the run's evaluators, or the default ones, on `data` if given.

    `data` is a key of the run's. It may also be a file, a table in memory or a data set's config,
    for the default evaluator; `run` may then be any export, or a name on the hub. `chat` reads it
    as conversations. A file is read as the run's training data was, if that was one of the general
    data sets, such as `table`. Otherwise its columns decide: conversations, `prompt` with `target`
    or `completion`, or `text` and any `label`. A file in a benchmark's own layout needs a config.
    The run's evaluators are those of `stage`, or else of the last trainer and the stages after it.
    `evaluator` takes the place of the run's: a config, a name, or a list of those. A name or a
    label that the run has stands for the run's own.
    With `task`, a model that has tasks treats every example as that one's.
    `precision` defaults to the run's.
    """
    show_messages()
    if not is_run(run):
        key = None if data is None else "val"
        named = [] if evaluator is None else named_evaluators(evaluator, data=key)
        return evaluate_model(run, data, chat, stage, checkpoint, device, task, precision, named)
    is_given = data is not None and not _is_key(run, data)
    if chat is not None and not is_given:
        raise UserError("the run's data sets say how they are read. Give --data a file.", "--chat")
    key = "val" if is_given else None if data is None else str(data)
    run = Run(run)
    folder = run.stage(stage, checkpoint)
    chosen = run.checkpoint(stage, checkpoint)
    search = SearchPath.recorded(run.info.get("search", []), run.path)
    stages = _configs_of(run, [folder.id] if stage else _stages_of_last_model(run))
    held_out = stages[0][1].get("val_data") or "val"
    reading = training_data(run, stage, checkpoint) if is_given else {}
    if evaluator is None:
        has_val = bool((run.config.get("data") or {}).get(held_out))
        evaluators = _choose_evaluators(
            [] if is_given else stages, key, held_out if has_val else None, search
        )
    else:
        configured = _configured(stages, search)
        evaluators = named_evaluators(evaluator, configured, key, held_out, run.path)
        reading = _reading_for(named_evaluators(evaluator, configured), run) or reading
    given = {"val": given_dataset(data, chat, reading)} if is_given and data is not None else {}
    for file in code_record.changed_files(folder):
        log.warning('%s has changed since stage "%s" ran, and so may the scores.', file, folder.id)
    seeds = Seeds(**folder.record["settings"]["seed"])
    datasets = _read_datasets(run, evaluators, search, seeds, given)
    stages_run = run.stages()

    def examples(key: str) -> Sequence[Example]:
        then = None if key in given else folder.record["data"].get(key)
        # Rows that the run has scored in their cut form may be cut again.
        used = [each.record["data"][key] for each in stages_run if key in each.record["data"]]
        is_as_then = key not in given and any(not datasets.files_changed(key, u) for u in used)
        encoded = datasets.encode(key, model, may_cut=is_as_then)
        if then and datasets.difference(key, then):
            log.warning("data.%s has changed since this run used it.", key)
        return encoded

    with (
        runtime_of(run, stage, checkpoint, device, precision) as runtime,
        _outputs_folder(run, folder.id, is_kept=not given) as outputs,
    ):
        model = chosen.load_model().to(runtime.device)
        context = Context(
            model=model,
            examples=functools.cache(examples),
            data_keys=datasets.configs.keys(),
            folder=outputs,
            runtime=runtime,
            seeds=seeds.for_stage(folder.id),
            step=chosen.step,
            lineage=Lineage(restore(run.config), search, seeds, run.path, folder.id, chosen.step),
        )
        _, trainer = stages[0]
        if size := trainer.get("micro_batch_size") or trainer.get("batch_size"):
            context.batch_size = size
        with model.on_task(task):
            if evaluator is None:
                scores = score(_build(evaluators, context, key or held_out), context)
            else:
                scores = score_named(evaluators, context)
        return scores if given else {"step": run.last_training(folder, chosen.step)[1], **scores}


def _reading_for(evaluators: Sequence[Lazy[Evaluator]], run: Run) -> dict[str, Any]:
    """A file is read as the run read the set that they score, with the columns that it keeps."""
    configs = map((run.config.get("data") or {}).get, keys_read(evaluators))
    return next((parts_of(restore(each))[0] for each in configs if isinstance(each, Mapping)), {})


def _is_key(run: str | os.PathLike[str], data: object) -> bool:
    return isinstance(data, str) and (
        data in (Run(run).config.get("data") or ()) or not Path(data).is_file()
    )


def _build(chosen: Sequence[Lazy[Evaluator]], context: Context, data: str) -> list[Evaluator]:
    """With the default that suits the model, and with the scores of the objective."""
    try:
        trainer = context.lineage.trainer()
        trainer = trainer and trainer.for_model(context.model)
    except UserError as error:  # as when its plugin is not loaded
        log.warning("The trainer's objective is not scored: %s", error)
        trainer = None
    evaluators = [each.build() for each in chosen if each.place != _DEFAULT]
    names = score_names(evaluators)
    has_default = len(evaluators) < len(chosen)
    if has_default:
        defaults = (
            trainer_evaluators(trainer, context, data)
            if trainer
            else default_evaluators(context, data)
        )
        evaluators[:0] = [each for each in defaults if not set(each.scores) & set(names)]
    names = reported_scores(evaluators, context)
    is_scored = has_default or any(name.startswith(f"{data}/") for name in names)
    if trainer and validates_objective(trainer) and is_scored and data in context.data_keys:
        try:
            evaluators.append(ObjectiveScores(context.lineage.restore(context), data, names))
        except UserError as error:  # as when its teacher is gone
            log.warning("The trainer's objective is not scored: %s", error)
    return evaluators


def _configs_of(run: Run, stage_ids: Sequence[str]) -> list[tuple[str, dict[str, Any]]]:
    """The place and the config of each stage."""
    by_id = {config["id"]: (place, config) for place, config in stage_configs(restore(run.config))}
    if unknown := [stage_id for stage_id in stage_ids if stage_id not in by_id]:
        raise storage.damaged(run.path / "config.json", f'it has no stage "{unknown[0]}"')
    return [by_id[stage_id] for stage_id in stage_ids]


def _read_datasets(
    run: Run,
    evaluators: Sequence[Lazy[Evaluator]],
    search: SearchPath,
    seeds: Seeds,
    given: Mapping[str, Lazy[Dataset]],
) -> Datasets:
    # Stages record the data that they read, which includes the outputs of earlier stages.
    configs = {
        key: used["config"] for each in run.stages() for key, used in each.record["data"].items()
    }
    configs |= run.config.get("data") or {}
    known = {
        key: Lazy[Dataset]("dataset", restore(config), f"data.{key}", search)
        for key, config in configs.items()
        if config
    }
    known |= given
    datasets = Datasets(known, seeds.data)
    for key in (reference.value for reference in data_references(evaluators)):
        if key not in known:
            raise UserError(
                f'the run has no data set "{key}"; --data names one. {suggest(key, known)}'
            )
        check_name(key, "data")
        datasets.read([key])
    return datasets


@contextmanager
def _outputs_folder(run: Run, stage_id: str, is_kept: bool) -> Iterator[Path]:
    """Predictions for data that the run does not name would pass for those of its own."""
    if not is_kept:
        with tempfile.TemporaryDirectory() as scratch:
            yield Path(scratch)
    elif os.access(run.path, os.W_OK):
        yield run.path / "eval" / stage_id
    else:
        folder = Path(tempfile.mkdtemp(prefix="fw-eval-"))
        log.info("The run is read-only, so any predictions go to %s.", folder)
        yield folder


def _stages_of_last_model(run: Run) -> list[str]:
    """The last stage that trained, and those after it, whose evaluators all score its model."""
    ids = [stage.id for stage in run.stages()]
    return ids[ids.index(run.stage(checkpoint="best").id) :]


def _choose_evaluators(
    stages: Sequence[tuple[str, dict[str, Any]]],
    data: str | None,
    held_out: str | None,
    search: SearchPath,
) -> list[Lazy[Evaluator]]:
    """With `data`, those that score that set. If none does, all are pointed at it."""
    found = _configured(stages, search)
    if not found or (held_out and not stages[0][1].get("evaluators")):
        found.insert(0, Lazy("evaluator", {"name": "loss", "data": held_out or "val"}, _DEFAULT))
    if data and not (found := pointed_at(data, found)):
        raise UserError("none of the run's evaluators takes a data set.", "--data")
    return _without_repeats(found)


def _configured(
    stages: Sequence[tuple[str, dict[str, Any]]], search: SearchPath
) -> list[Lazy[Evaluator]]:
    return [
        without_interval(Lazy("evaluator", config, f"{place}.evaluators.{number}", search))
        for place, stage in stages
        for number, config in enumerate(stage.get("evaluators") or [])
    ]


def _without_repeats(found: Sequence[Lazy[Evaluator]]) -> list[Lazy[Evaluator]]:
    chosen: dict[str, Lazy[Evaluator]] = {}
    for each in found:
        names = [_DEFAULT] if each.place == _DEFAULT else each.build().scores
        if taken := [name for name in names if name in chosen]:
            log.info(
                "Leaving out %s, since %s reports %s.", each.place, chosen[taken[0]].place, taken[0]
            )
        else:
            chosen |= dict.fromkeys(names, each)
    return list(dict.fromkeys(chosen.values()))
