"""Noticing that a stage's data, code or other models are no longer those that it worked with."""

import logging
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import attrs

from fw.config import UserError
from fw.config.construct import canonical
from fw.config.secrets import stands_for
from fw.core.runs.run import StageFolder
from fw.experiment.data_loading import Datasets
from fw.experiment.plan import Plan, StagePlan
from fw.experiment.resume import code_record, sources
from fw.tracking.console import quiet

log = logging.getLogger(__name__)


@attrs.frozen
class InputChange:
    stage: StageFolder
    what: str | None
    """None if it cannot alter a result, as when a file has only moved."""
    data: dict[str, Any] = attrs.field(factory=dict)
    """The data sets as they are now, for the stage's record."""

    def record(self, plan: Plan) -> None:
        """So that it need not be accepted again."""
        stage, planned = self.stage, plan.stages[self.stage.record["position"]]
        if self.what:
            note_accepted(stage, self.what)
        stage.update(
            data=stage.record["data"] | self.data,
            code=code_record.record(stage, plan, planned),
            sources=stage.record["sources"] | sources.sources_of(planned),
        )


def changed_inputs(stages: Sequence[StageFolder], plan: Plan) -> list[InputChange]:
    """Of these stages of the plan. What is gone does not count."""
    changes: list[InputChange] = []
    for stage in stages:
        planned = plan.stages[stage.record["position"]]
        changes += _changed_data(stage, plan)
        whats = [*code_record.changes(stage, plan, planned), *_changed_sources(stage, planned)]
        changes += [InputChange(stage, what) for what in whats]
    return changes


def refuse(changes: Sequence[InputChange], mended: Collection[str] = ()) -> None:
    """`mended` is the code of a stage that crashed, which may change freely."""
    stale = [change for change in changes if change.what and change.what not in mended]
    if not stale:
        return
    first, lines = stale[0].stage, dict.fromkeys(change.what for change in stale)
    raise UserError(
        f'these have changed since stage "{first.id}" of {first.path.parents[1]} '
        f"{'finished' if first.finished else 'began'}:\n"
        + "".join(f"  {line}\n" for line in lines)
        + f"Restore them, choose another --name, or pass --redo {first.id} to run again from that "
        "stage. To keep the work that is done and go on, pass --accept-changes."
    )


def check_data(stage: StageFolder, key: str, datasets: Datasets, accept: bool) -> str | None:
    """As a stage reads a set: refuses other examples than it began with, or else tells of them."""
    then = stage.record["data"].get(key)
    difference = datasets.difference(key, then) if then else None
    if difference and not accept:
        raise UserError(
            f'the examples are not the ones that stage "{stage.id}" began with ({difference}). '
            "Their source has changed, or this version of fw reads it more correctly. Restore "
            f"the data, pass --redo {stage.id} to start that stage again, or pass "
            "--accept-changes to go on with the new examples.",
            f"data.{key}",
        )
    return difference and f"data.{key} ({difference})"


def note_accepted(stage: StageFolder, what: str) -> None:
    saved = stage.checkpoints.all()
    entry = {"step": saved[-1].step if saved else 0, "change": what}
    stage.update(accepted_changes=[*stage.record.get("accepted_changes", []), entry])
    log.warning(
        'Stage "%s" keeps its work up to step %d, from before a change of %s.',
        stage.id,
        *entry.values(),
    )


def _changed_data(stage: StageFolder, plan: Plan) -> Iterator[InputChange]:
    """A set whose config or files have changed is read again, in the stage's own tokens."""
    datasets, model = Datasets(plan.data, plan.seeds.data), None
    for key, then in stage.record["data"].items():
        if key not in plan.data:
            continue
        config = canonical(plan.data[key])
        has_other_files = key in plan.given_data and datasets.files_changed(key, then)
        if stands_for(then["config"], config) and not has_other_files:
            continue
        if model is None and (newest := stage.checkpoints.newest(model_only=True)):
            model = newest.load_model()
        if model is None:
            unread = then | {"config": config, "files": []}
            yield InputChange(stage, f"data.{key}", {key: unread})
            continue
        with quiet():
            datasets.encode(key, model)
        difference = datasets.difference(key, then)
        what = difference and f"data.{key} ({difference})"
        yield InputChange(stage, what, {key: datasets.describe(key)})


def _changed_sources(stage: StageFolder, planned: StagePlan) -> Iterator[str]:
    for place, now in sources.sources_of(planned).items():
        then = stage.record["sources"].get(place, now)
        if then["name"] == now["name"] and (files := sources.differ(then, now)):
            yield f"{place}: {now['name']} ({', '.join(files)})"
