"""Deciding whether a config may continue an existing run."""

import json
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from fw.config import UserError
from fw.config.construct import canonical
from fw.config.secrets import stands_for
from fw.core.runs.run import StageFolder
from fw.experiment.data_loading import Datasets
from fw.experiment.plan import Plan, StagePlan
from fw.tracking.console import quiet

log = logging.getLogger(__name__)

_DEFAULT = "(not set)"


@attrs.frozen
class Change:
    path: tuple[str, ...]
    old: Any
    new: Any

    def at(self, place: str) -> str:
        old, new = (
            v if v is _DEFAULT else json.dumps(v, ensure_ascii=False) for v in (self.old, self.new)
        )
        return f"{'.'.join(filter(None, (place, *self.path)))}: {old} -> {new}"

    @property
    def grows(self) -> bool:
        numbers = isinstance(self.old, int | float) and isinstance(self.new, int | float)
        return numbers and self.new > self.old


@attrs.define
class AcceptedChanges:
    notices: list[str] = attrs.field(factory=list)
    extended: bool = False
    """Whether the last stage that has begun is now to do more work."""
    data: list["DataChange"] = attrs.field(factory=list)


@attrs.frozen
class DataChange:
    """A data set that a stage has read, and that has another config now."""

    stage: StageFolder
    key: str
    description: dict[str, Any]
    difference: str | None
    """None if its examples are the same."""

    def record(self) -> None:
        if self.difference:
            record_change(self.stage, f"data.{self.key}: {self.difference}")
        self.stage.update(data=self.stage.record["data"] | {self.key: self.description})


def differences(old: Any, new: Any, path: tuple[str, ...] = ()) -> Iterator[Change]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in sorted({*old, *new}):
            yield from differences(old.get(key, _DEFAULT), new.get(key, _DEFAULT), (*path, key))
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, (*path, str(index)))
    elif not stands_for(old, new):
        yield Change(path, old, new)


def review(begun: Sequence[StageFolder], plan: Plan, accept_changes: bool) -> AcceptedChanges:
    """Refuses, with the differences, any change that would alter work already done.

    Each stage declares what is `adjustable` or `extendable`, so this needs to know none of them.
    """
    accepted = AcceptedChanges()
    refused: dict[str, int] = {}  # each difference, with the position of the stage to redo
    for position, folder in enumerate(begun):
        planned = plan.stages[position] if position < len(plan.stages) else None
        if folder.record["position"] != position:
            raise UserError(
                f'a stage before "{folder.id}" is gone from {folder.path.parent}. Restore its '
                f"folder, or pass --redo {planned.id if planned else folder.id}."
            )
        if planned is None or planned.id != folder.id:
            now = f'is "{planned.id}"' if planned else "is gone"
            refused.setdefault(f'stage {position + 1} was "{folder.id}", and now {now}', position)
            break
        for line, is_growth in _review_stage(folder, planned, plan, folder is begun[-1], accepted):
            # A stage can go on from where it ended once the ones after it are set aside.
            refused.setdefault(line, position + 1 if is_growth else position)
        for line in _review_data(folder, plan, accept_changes, accepted):
            refused.setdefault(line, position)
    if refused:
        first = begun[min(refused.values())].id
        raise UserError(
            f"the run {begun[0].path.parents[1]} was begun with a different config:\n"
            + "".join(f"  {line}\n" for line in refused)
            + f"Undo the change, start another run with --name, or pass --redo {first} "
            "to set that stage and the later ones aside."
        )
    return accepted


def check_data(
    folder: StageFolder, key: str, datasets: Datasets, accept_changes: bool
) -> str | None:
    """Refuses other examples than the stage began with or, if those are accepted, tells of them."""
    then = folder.record["data"].get(key)
    difference = datasets.difference(key, then) if then else None
    if difference and not accept_changes:
        raise UserError(
            f'the examples are not the ones that stage "{folder.id}" began with ({difference}). '
            "Their files have changed, or this version of fw reads them more correctly. Restore "
            f"the data, pass --redo {folder.id} to start that stage again, or pass "
            "--accept-changes to go on with the new examples.",
            f"data.{key}",
        )
    return difference and f"data.{key}: {difference}"


def record_change(folder: StageFolder, change: str) -> None:
    saved = folder.checkpoints.all()
    entry = {"step": saved[-1].step if saved else 0, "change": change}
    folder.update(accepted_changes=[*folder.record.get("accepted_changes", []), entry])
    log.warning('Stage "%s" has other examples after step %d: %s.', folder.id, *entry.values())


def changed_data(folder: StageFolder, plan: Plan) -> list[str]:
    """The data sets whose files are no longer those that the stage read."""
    datasets, used = Datasets(plan.data, plan.seeds.data), folder.record["data"]
    return [k for k in used if k in plan.given_data and datasets.files_changed(k, used[k])]


def _review_stage(
    folder: StageFolder, planned: StagePlan, plan: Plan, is_last: bool, accepted: AcceptedChanges
) -> Iterator[tuple[str, bool]]:
    """Yields what is refused, and whether it is just more work. The rest goes to `accepted`."""
    old, new = dict(folder.record["settings"]), plan.settings(planned)
    place = planned.config.place
    # Naming the checkpoint that the stage took by default when it began changes nothing.
    taken = folder.record["default_checkpoint"]

    def changes(old: Any, new: Any) -> list[Change]:
        as_before = (("checkpoint",), _DEFAULT, taken)
        return [c for c in differences(old, new) if (c.path[-1:], c.old, c.new) != as_before]

    for change in changes(old.pop("stage"), new.pop("stage")):
        if change.path[0] in planned.stage.adjustable(folder.finished):
            accepted.notices.append(f"Changed {change.at(place)}, for any steps still to come.")
            continue
        is_growth = change.path[0] in planned.stage.extendable() and change.grows
        if is_growth and is_last:
            accepted.extended = True
            accepted.notices.append(
                f"Extending {change.at(place)}. A decaying rate now follows the new length."
            )
        else:
            yield change.at(place), is_growth
    model_place = planned.model.place if planned.model else f"{place}.model"
    compared = {model_place: (old.pop("model"), new.pop("model")), "": (old, new)}
    for where, pair in compared.items():
        yield from ((change.at(where), False) for change in changes(*pair))


def _review_data(
    folder: StageFolder, plan: Plan, accept_changes: bool, accepted: AcceptedChanges
) -> Iterator[str]:
    """Yields what is refused. A path or an argument may change if the examples stay the same."""
    for key, used in folder.record["data"].items():
        now = canonical(plan.data[key]) if key in plan.data else _DEFAULT
        lines = [change.at(f"data.{key}") for change in differences(used["config"], now)]
        change = _read_again(folder, plan, key) if lines else None
        if change and (accept_changes or not change.difference):
            accepted.data.append(change)
            same = "" if change.difference else ", which gives the same examples"
            accepted.notices += [f"Changed {line}{same}." for line in lines]
        else:
            yield from lines


def _read_again(folder: StageFolder, plan: Plan, key: str) -> DataChange | None:
    """In the tokens of the stage's newest checkpoint. None if it has none, or the set is gone."""
    newest = folder.checkpoints.newest(model_only=True)
    if newest is None or key not in plan.data:
        return None
    datasets = Datasets(plan.data, plan.seeds.data)
    with quiet():
        datasets.encode(key, newest.load_model())
    difference = datasets.difference(key, folder.record["data"][key])
    return DataChange(folder, key, datasets.describe(key), difference)
