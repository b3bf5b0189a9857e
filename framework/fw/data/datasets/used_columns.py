"""Which columns of a table a data set reads, told from its config alone."""

from collections.abc import Mapping, Sequence
from typing import Any

from fw.config import Lazy
from fw.data.datasets.chat import Chat
from fw.data.datasets.plain_text import Text
from fw.data.datasets.preferences import Preferences
from fw.data.datasets.table import Hub, Table
from fw.data.datasets.template import braced, near_miss
from fw.data.readers.conversations import COLUMNS, FURTHER_COLUMNS
from fw.data.readers.preferences import SIDES
from fw.data.readers.rows import normalized

_ALWAYS: dict[Any, Sequence[str]] = {
    Table: (),
    Hub: (),
    Text: (),
    Chat: (*COLUMNS, *FURTHER_COLUMNS),
    Preferences: (*COLUMNS, *FURTHER_COLUMNS, *SIDES),
}


def used_columns(dataset: Lazy[Any], columns: Sequence[str]) -> list[str]:
    """All of them for a data set of another kind, or if it finds none and has to say so."""
    if dataset.component.factory not in _ALWAYS:
        return list(columns)
    named = _named(dataset.call.arguments)
    wanted = {*_ALWAYS[dataset.component.factory], *named, *(n.partition(".")[0] for n in named)}
    known, present = set(map(normalized, wanted)), set(map(normalized, columns))
    # The error for a misspelt name offers the right one.
    slips = {near_miss(name, columns, wanted) for name in named if normalized(name) not in present}
    return [each for each in columns if normalized(each) in known or each in slips] or list(columns)


def _named(arguments: Mapping[str, Any]) -> list[str]:
    templates = [each for each in arguments.values() if isinstance(each, str)]
    whole = [*arguments.get("keep", ()), *filter(None, [arguments.get("column")])]
    return [*whole, *(name for template in templates for name in braced(template))]
