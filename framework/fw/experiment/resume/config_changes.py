"""Deciding whether a config may continue an existing run."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from fw.config import UserError
from fw.config.construct import canonical
from fw.config.secrets import stands_for
from fw.core.runs.run import StageFolder
from fw.experiment.plan import Plan, StagePlan
from fw.experiment.resume import sources
from fw.experiment.resume.inputs import InputChange, changed_inputs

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
    inputs: list[InputChange] = attrs.field(factory=list)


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
    if not refused:  # reading data again needs the config that the stages were begun with
        accepted.inputs = changed_inputs(begun, plan)
    for position, folder in enumerate(begun):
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


def _review_stage(
    folder: StageFolder, planned: StagePlan, plan: Plan, is_last: bool, accepted: AcceptedChanges
) -> Iterator[tuple[str, bool]]:
    """Yields what is refused, and whether it is just more work. The rest goes to `accepted`."""
    old, new = dict(folder.record["settings"]), plan.settings(planned)
    place = planned.config.place

    def changes(old: Any, new: Any, where: str) -> list[Change]:
        found = differences(old, new)
        return [each for each in found if not _names_the_same(each, where, folder, planned)]

    for change in changes(old.pop("stage"), new.pop("stage"), place):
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
        yield from ((change.at(where), False) for change in changes(*pair, where))


def _names_the_same(change: Change, where: str, folder: StageFolder, planned: StagePlan) -> bool:
    """As the checkpoint that was the stage's default does, or the new path of a moved file."""
    if (change.path[-1:], change.old) == (("checkpoint",), _DEFAULT):
        return bool(change.new == folder.record["default_checkpoint"])
    place = ".".join((where, *change.path))
    if not (then := folder.record["sources"].get(place)):
        return False
    now = sources.sources_of(planned).get(place)
    # Its record may have the new name already, while the stage's settings keep the first.
    return bool(now and sources.has_moved(then | {"name": change.old}, now))


def _review_data(
    folder: StageFolder, plan: Plan, accept_changes: bool, accepted: AcceptedChanges
) -> Iterator[str]:
    """Yields what is refused. A path or an argument may change if the examples stay the same."""
    for key, used in folder.record["data"].items():
        now = canonical(plan.data[key]) if key in plan.data else _DEFAULT
        lines = [change.at(f"data.{key}") for change in differences(used["config"], now)]
        read = [each for each in accepted.inputs if each.stage is folder and key in each.data]
        if read and (accept_changes or not read[0].what):
            same = "" if read[0].what else ", which gives the same examples"
            accepted.notices += [f"Changed {line}{same}." for line in lines]
        else:
            note = " (other examples; to go on with them, pass --accept-changes)" if read else ""
            yield from (line + note for line in lines)
