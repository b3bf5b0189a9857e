"""Several callbacks as one."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import attrs

from fw.base.grouping import nested
from fw.config import with_defaults
from fw.core import Callback, Stateful
from fw.core.runtime.ranks import Ranks


class Callbacks:
    """Each is called in turn. The first one's contexts are the outermost."""

    def __init__(self, callbacks: Iterable[object]) -> None:
        self._all = [with_defaults(Callback, each) for each in callbacks]

    @property
    def wants_to_stop(self) -> bool:
        return any(each.wants_to_stop for each in self._all)

    def after_step(self, step: int, values: Mapping[str, Any]) -> None:
        for each in self._all:
            each.after_step(step, values)

    def before_report(self) -> dict[str, float]:
        given = (each.before_report() or {} for each in self._all)
        return {name: value for values in given for name, value in values.items()}

    def after_report(self, record: Mapping[str, Any]) -> None:
        for each in self._all:
            each.after_report(dict(record))

    def around_stage(self) -> AbstractContextManager[None]:
        return nested(each.around_stage() for each in self._all)

    def around_step(self) -> AbstractContextManager[None]:
        return nested(each.around_step() for each in self._all)

    def around_evaluation(self) -> AbstractContextManager[None]:
        return nested(each.around_evaluation() for each in self._all)

    def around_save(self) -> AbstractContextManager[None]:
        return nested(each.around_save() for each in self._all)


@attrs.frozen
class OnEachRank:
    """Saves every rank's state of a part. A rank that the checkpoint lacks takes the first's."""

    _part: Stateful
    _ranks: Ranks

    def state_dict(self) -> list[Any]:
        return self._ranks.gather(self._part.state_dict())

    def load_state_dict(self, states: Sequence[Any]) -> None:
        rank = self._ranks.rank
        self._part.load_state_dict(states[rank if rank < len(states) else 0])
