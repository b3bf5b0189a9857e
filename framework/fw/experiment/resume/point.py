"""Working out where a run goes on, and making its folder ready. Only the main rank does this."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
import torch

from fw.base.errors import suggest
from fw.config import UserError
from fw.core import Example, Model, Run
from fw.core.building import Conventions, building
from fw.core.runs import storage
from fw.core.runs.checkpoints import Checkpoint
from fw.core.runs.run import StageFolder
from fw.experiment import run_writing
from fw.experiment.check.dry_run import dry_run
from fw.experiment.data_loading import Datasets
from fw.experiment.plan import Plan, StagePlan
from fw.experiment.resume import code_record, config_changes, inputs, sources
from fw.tracking.console import quiet

log = logging.getLogger(__name__)


@attrs.frozen
class _ResumePoint:
    """What becomes of each stage that has a folder."""

    kept: list[StageFolder]
    """Those with work that stays, of which only the last can be unfinished."""
    replaced: list[StageFolder]
    """Those that --redo archives."""
    empty: list[StageFolder]
    accepted: config_changes.AcceptedChanges
    reopens_last: bool
    """Whether the last one that is kept had finished, and now has more to do."""

    @property
    def done(self) -> list[StageFolder]:
        closed = self.kept[:-1] if self.reopens_last else self.kept
        return [stage for stage in closed if stage.finished]

    @property
    def changes_saved_work(self) -> bool:
        return bool(self.replaced) or self.reopens_last or self.accepted.extended


def prepare_run(
    plan: Plan,
    path: Path,
    datasets: Datasets,
    redo: str | None,
    accept_changes: bool,
    device: torch.device,
) -> tuple[int, list[str]]:
    """Returns how many stages are finished, and what to announce.

    No saved work changes until every check has passed.
    """
    run_writing.repair(path)
    stages = Run(path).stages() if (path / "run.json").exists() else []
    if moves := sources.moves(stages, plan):  # first, since the checks may load a checkpoint
        run_writing.note_moves(Run(path), moves)
    point = _find_resume_point(plan, stages, redo, accept_changes)
    if not accept_changes:
        inputs.refuse(point.accepted.inputs, _crashed_code(plan, path, point))
    _warn_of_lost_checkpoints(point.done)
    if remaining := plan.stages[len(point.done) :]:
        _read_data(plan, datasets, point.done)
        is_new_config = not stages or _stored_config(path) != plan.config
        if point.changes_saved_work or (is_new_config and len(remaining) > 1):
            with building(conventions=conventions_of(point.kept)):
                _dry_run_remaining(plan, datasets, point, accept_changes)

    _rearrange_stages(plan, path, point)
    run_writing.begin(path, plan, device)
    storage.write_json(path / "config.json", plan.config)
    notices = list(point.accepted.notices)
    if point.kept and (added := [planned.id for planned in plan.stages[len(point.kept) :]]):
        notices.append(f"Stages still to begin: {', '.join(added)}.")
    return len(point.done), notices


def conventions_of(stages: Sequence[StageFolder]) -> Conventions:
    """Every model of a run is built by those that the run began with."""
    return Conventions(**stages[0].record["conventions"]) if stages else Conventions()


def _find_resume_point(
    plan: Plan, stages: Sequence[StageFolder], redo: str | None, accept_changes: bool
) -> _ResumePoint:
    begun = [stage for stage in stages if stage.finished or stage.has_work]
    kept = begun if redo is None else begun[: _redo_position(plan, stages, redo)]
    accepted = config_changes.review(kept, plan, accept_changes)
    return _ResumePoint(
        kept=kept,
        replaced=begun[len(kept) :],
        empty=[stage for stage in stages if stage not in begun],
        accepted=accepted,
        reopens_last=bool(kept) and kept[-1].finished and _must_reopen(kept[-1], accepted.extended),
    )


def _redo_position(plan: Plan, stages: Sequence[StageFolder], redo: str) -> int:
    positions = {planned.id: planned.position for planned in plan.stages}
    for stage in stages:
        positions[stage.id] = min(stage.record["position"], positions.get(stage.id, len(stages)))
    if redo not in positions:
        raise UserError(f'there is no stage "{redo}". {suggest(redo, positions)}', "--redo")
    return positions[redo]


def _stored_config(path: Path) -> dict[str, Any] | None:
    try:
        return Run(path).config
    except UserError:  # it is about to be written anew
        return None


def _crashed_code(plan: Plan, path: Path, point: _ResumePoint) -> set[str]:
    """That of the stage in which the last attempt failed. A researcher must be able to mend it."""
    has_failed = bool(point.kept) and Run(path).info.get("status") == "failed"
    if not has_failed or len(point.done) == len(plan.stages):
        return set()
    return code_record.used_by(plan, plan.stages[len(point.done)])


def _warn_of_lost_checkpoints(done: Sequence[StageFolder]) -> None:
    for stage in done:
        if not stage.checkpoints.all():
            log.warning(
                'Stage "%s" has no checkpoint left. To get its model back, pass --redo %s.',
                stage.id,
                stage.id,
            )


def _read_data(plan: Plan, datasets: Datasets, done: Sequence[StageFolder]) -> None:
    """All but the data sets that only finished stages used."""
    needed = {key for planned in plan.stages[len(done) :] for key in planned.data_keys}
    spent = {key for stage in done for key in stage.record["data"]} - needed
    datasets.read(key for key in plan.given_data if key not in spent)
    for key in sorted(needed):
        datasets.files(key)  # of those, too, that wait for an earlier stage


def _dry_run_remaining(
    plan: Plan, datasets: Datasets, point: _ResumePoint, accept_changes: bool
) -> None:
    """So that a mistake shows before saved work is moved, and before earlier stages train."""
    log.info("Checking the stages.")
    remaining = plan.stages[len(point.done) :]
    folders = {stage.id: stage for stage in point.kept}

    def examples(planned: StagePlan, model: Model, key: str) -> Sequence[Example]:
        encoded = datasets.encode(key, model)
        if planned.id in folders:
            inputs.check_data(folders[planned.id], key, datasets, accept_changes)
        return encoded

    start = _starting_checkpoint(point, remaining[0])
    with quiet():
        dry_run(plan, remaining, datasets, examples, start)


def _starting_checkpoint(point: _ResumePoint, first: StagePlan) -> Checkpoint | None:
    if len(point.kept) > len(point.done):
        newest = point.kept[-1].checkpoints.newest(model_only=True)
        if newest and newest.resumable:
            return newest
    return None if first.model else final_checkpoint(point.done[-1])


def _rearrange_stages(plan: Plan, path: Path, point: _ResumePoint) -> None:
    if point.replaced:
        run_writing.archive_stages(Run(path), point.replaced)
    for stage in point.empty:
        storage.remove_folder(stage.path)
    for change in point.accepted.inputs:
        change.record(plan)
    if point.reopens_last:
        point.kept[-1].update(results=None)


def final_checkpoint(stage: StageFolder) -> Checkpoint:
    """The one that the next stage starts from: its best if it keeps one, and otherwise its last."""
    best = stage.checkpoints.best_step()
    try:
        return stage.checkpoints.choose(stage.record["step"] if best is None else best)
    except UserError as error:
        raise UserError(
            f'the {"last" if best is None else "best"} checkpoint of stage "{stage.id}" is needed, '
            f"but is gone or damaged. Restore it, or pass --redo {stage.id}."
        ) from error


def _must_reopen(stage: StageFolder, extended: bool) -> bool:
    """Whether a finished stage has more to do: more steps, or remaking its last checkpoint."""
    newest = stage.checkpoints.newest(model_only=not extended)
    if newest is None and extended:
        raise UserError(f'stage "{stage.id}" has no checkpoint left to go on from. Use --redo.')
    lost = newest is not None and newest.step != stage.record["step"]
    if lost:
        log.warning('Stage "%s" has lost its last checkpoint, which is now made again.', stage.id)
    return lost or extended
