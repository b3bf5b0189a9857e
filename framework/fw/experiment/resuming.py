"""Working out where a run goes on, and making its folder ready. Only the main rank does this."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import attrs
import torch

from fw.base.errors import suggest
from fw.config import UserError
from fw.core import Example, Model, Run
from fw.core.runs import storage
from fw.core.runs.checkpoints import Checkpoint
from fw.core.runs.run import StageFolder
from fw.experiment import config_changes, dry_run, run_writing
from fw.experiment.data_loading import Datasets
from fw.experiment.plan import Plan, StagePlan
from fw.tracking.console import hushed

log = logging.getLogger(__name__)


@attrs.frozen
class Preparation:
    plan: Plan
    path: Path
    datasets: Datasets

    def prepare(self, redo: str | None, device: torch.device) -> tuple[int, list[str]]:
        """Returns how many stages are finished, and what to announce.

        Nothing on disk changes until every check has passed.
        """
        run_writing.mend(self.path)
        stages = Run(self.path).stages() if (self.path / "run.json").exists() else []
        begun = [stage for stage in stages if stage.finished or stage.has_work]
        kept = begun[: self._redo_position(redo, stages)]
        verdict = config_changes.review(kept, self.plan)
        reopen = bool(kept) and kept[-1].finished and _must_reopen(kept[-1], verdict.extended)
        done = [stage for stage in (kept[:-1] if reopen else kept) if stage.finished]
        replaced, remaining = begun[len(kept) :], self.plan.stages[len(done) :]
        self._warn_of_changes(done)

        needed = {key for planned in remaining for key in planned.data_keys}
        spent = {key for stage in done for key in stage.record["data"]} - needed
        if remaining:
            self.datasets.read(key for key in self.plan.given_data if key not in spent)
            for key in sorted(needed):
                self.datasets.files(key)  # of those, too, that wait for an earlier stage
        is_new = True
        with suppress(UserError):  # config.json is written anew below
            is_new = not stages or Run(self.path).config != self.plan.config
        if remaining and (replaced or reopen or verdict.extended or (is_new and remaining[1:])):
            self._rehearse(kept, done)

        if replaced:
            run_writing.set_aside(Run(self.path), replaced)
        for stage in stages:
            if stage not in begun:
                storage.remove_folder(stage.path)
        if reopen:
            kept[-1].update(results=None)
        run_writing.begin(self.path, self.plan, device)
        storage.write_json(self.path / "config.json", self.plan.config)
        if kept and (added := [p.id for p in self.plan.stages[len(kept) :]]):
            verdict.notices.append(f"Stages still to begin: {', '.join(added)}.")
        return len(done), verdict.notices

    def _warn_of_changes(self, done: Sequence[StageFolder]) -> None:
        for stage in done:
            if not stage.checkpoints.all():
                log.warning(
                    'Stage "%s" has no checkpoint left. To get its model back, pass --redo %s.',
                    *(stage.id, stage.id),
                )
            for key in config_changes.changed_data(stage, self.plan):
                log.warning(
                    'data.%s has changed since stage "%s" finished, and its results are for '
                    "the old data. For the new, use another --name, or --redo %s.",
                    *(key, stage.id, stage.id),
                )

    def _rehearse(self, kept: Sequence[StageFolder], done: Sequence[StageFolder]) -> None:
        """So that a mistake shows before saved work is moved, and before earlier stages train."""
        log.info("Checking the stages.")
        remaining, folders = self.plan.stages[len(done) :], {stage.id: stage for stage in kept}
        start = kept[-1].checkpoints.newest(model_only=True) if kept[len(done) :] else None
        if not (start and start.resumable):
            start = None if remaining[0].model else final_checkpoint(done[-1])

        def examples(planned: StagePlan, model: Model, key: str) -> Sequence[Example]:
            encoded = self.datasets.encode(key, model)
            if planned.id in folders:
                config_changes.check_data(folders[planned.id], key, self.datasets.describe(key))
            return encoded

        with hushed():
            dry_run.rehearse(self.plan, remaining, examples, start)

    def _redo_position(self, redo: str | None, stages: Sequence[StageFolder]) -> int | None:
        if redo is None:
            return None
        positions = {planned.id: planned.position for planned in self.plan.stages}
        for stage in stages:
            positions[stage.id] = min(
                stage.record["position"], positions.get(stage.id, len(stages))
            )
        if redo not in positions:
            raise UserError(f'there is no stage "{redo}". {suggest(redo, positions)}', "--redo")
        return positions[redo]


def final_checkpoint(stage: StageFolder) -> Checkpoint:
    try:
        return stage.checkpoints.choose(stage.record["step"])
    except UserError as error:
        raise UserError(
            f'the last checkpoint of stage "{stage.id}" is needed, but is gone or damaged. '
            f"Restore it, or pass --redo {stage.id}."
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
