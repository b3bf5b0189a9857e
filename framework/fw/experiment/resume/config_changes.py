"""Deciding whether a config may continue an existing run."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from fw.config import UserError
from fw.config.construct import canonical
from fw.config.secrets import stands_for
from fw.core.runs.run import StageFolder
from fw.experiment.data_loading import Datasets
from fw.experiment.plan import Plan, StagePlan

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


def differences(old: Any, new: Any, path: tuple[str, ...] = ()) -> Iterator[Change]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in sorted({*old, *new}):
            yield from differences(old.get(key, _DEFAULT), new.get(key, _DEFAULT), (*path, key))
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, (*path, str(index)))
    elif not stands_for(old, new):
        yield Change(path, old, new)


def review(begun: Sequence[StageFolder], plan: Plan) -> AcceptedChanges:
    """Refuses, with the differences, any change that would alter work already done."""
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
    if refused:
        first = begun[min(refused.values())].id
        raise UserError(
            f"the run {begun[0].path.parents[1]} was begun with a different config:\n"
            + "".join(f"  {line}\n" for line in refused)
            + f"Undo the change, start another run with --name, or pass --redo {first} "
            "to set that stage and the later ones aside."
        )
    return accepted


def check_data(folder: StageFolder, key: str, datasets: Datasets) -> None:
    then = folder.record["data"].get(key)
    if then and (difference := datasets.difference(key, then)):
        raise UserError(
            f'the examples are not the ones that stage "{folder.id}" began with ({difference}). '
            f"Restore the data, or pass --redo {folder.id}.",
            f"data.{key}",
        )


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
    for change in differences(old.pop("stage"), new.pop("stage")):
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
    for key, used in folder.record["data"].items():
        now = canonical(plan.data[key]) if key in plan.data else _DEFAULT
        compared[f"data.{key}"] = (used["config"], now)
    for where, pair in compared.items():
        yield from ((change.at(where), False) for change in differences(*pair))
