"""Examples of actions, from a table or from the keyword stand-in, and the list that chat offers."""

import ast
import json
import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import attrs

from fw import Example, Model, StageContext, UserError, register
from fw.config import Count, DataKey, Natural, located
from fw.core import QuickStage, write_json
from fw.data import Format, Row, read_rows
from fw_persona.formatter import Formatter
from fw_persona.readers import SILENCE, DialogueFormat, after_skipping, facts_in, read_dialogues
from fw_persona.rules import Rule, action_of, chosen_rules

log = logging.getLogger("fw.persona")

ACTIONS_FILE = "actions.json"


class _Act(NamedTuple):
    action: str
    history: Sequence[str]
    response: str
    origin: str


def _examples(
    model: Model, acts: Sequence[_Act], max_length: int | None, stand_in: bool
) -> list[Example]:
    formatter, examples = Formatter(model, max_length), []
    for act in acts:
        prefix, turns = formatter.action_prefix(act.action), [*act.history, act.response]
        with located(act.origin):
            [example] = formatter.examples(prefix, formatter.turns(turns), [len(act.history)])
        extra = {"action": act.action, "stand_in": stand_in}
        examples.append(attrs.evolve(example, extra=extra, domain=act.action, origin=act.origin))
    return examples


@register("dataset", "actions")
class Actions:
    """A table with the columns `action`, `history` and `response`.

    A history is a list of turns, or a text with one to a line. It may be empty.

    Args:
        path: The table's file.
        limit: Only this many of the first rows are kept.
        max_length: A longer history loses its oldest turns. By default, one over the model's limit
            is an error.
        format: The files' format. By default their content and their names tell.
        quotes: Whether double quotes enclose cells, or are text. By default the file tells.
        encoding: The files' text encoding, such as `cp1252`, if it is not Unicode.
    """

    def __init__(
        self,
        path: Path,
        format: Format | None = None,
        limit: Count | None = None,
        max_length: Count | None = None,
        quotes: bool | None = None,
        encoding: str | None = None,
    ) -> None:
        wanted = ["action", "history", "response"]
        rows = read_rows(path, format, quotes=quotes, wanted=wanted, encoding=encoding)
        self.acts = list(map(_from_row, islice(rows, limit)))
        self.max_length = max_length

    def examples(self, model: Model) -> list[Example]:
        return _examples(model, self.acts, self.max_length, stand_in=False)


def _from_row(row: Row) -> _Act:
    for column in ("action", "response"):
        if not (isinstance(text := row[column], str) and text.strip()):
            raise UserError(f"{row.origin} needs a text as its {column}. Fill it in.")
    history = row["history"] or []
    if isinstance(history, str):
        history = _turns_in_cell(history, row.origin)
    if not isinstance(history, list) or not all(isinstance(t, str) and t.strip() for t in history):
        raise UserError(f"{row.origin}: the history must be a list of turns, none of them empty.")
    turns = [turn.strip() for turn in history]
    action, response = row.cells["action"].strip(), row.cells["response"].strip()
    return _Act(action, turns[1:] if turns[:1] == [SILENCE] else turns, response, row.origin)


def _turns_in_cell(text: str, origin: str) -> Any:
    """A list in a CSV cell is JSON, or as Python prints it."""
    if not re.fullmatch(r"""\[\s*(['"].*)?\]""", text.strip(), re.DOTALL):
        return facts_in(text)
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError):
            return parse(text.strip())
    raise UserError(f"{origin}: the history looks like a list, but is not valid JSON.")


@register("dataset", "stand_in_actions")
class StandInActions:
    """A stand-in for real action examples: the turns of dialogues that just one rule matches.

    `requests` instead asks for each action in turn, at that many evenly spaced points of the
    dialogues, whatever was really said there. That is for evaluation, and has no responses.

    Args:
        path: A file of dialogues.
        format: The form of that file. By default its extension tells.
        rules: The actions, each with the keywords that show it. By default they are the paper's
            eleven.
        requests: The number of requests to make for evaluation, in the place of examples to train
            on.
        limit: Only this many of the first dialogues are read.
        skip: This many of the first dialogues are left out.
        max_length: A longer history loses its oldest turns. By default, one over the model's limit
            is an error.
        max_turns: Only this many of each dialogue's first turns are kept.
        encoding: The files' text encoding, such as `cp1252`, if it is not Unicode.
    """

    def __init__(
        self,
        path: Path,
        format: DialogueFormat | None = None,
        limit: Count | None = None,
        max_turns: Count | None = 20,
        max_length: Count | None = None,
        rules: Sequence[Rule] | None = None,
        requests: Count | None = None,
        encoding: str | None = None,
        skip: Natural = 0,
    ) -> None:
        rules, self.max_length = chosen_rules(rules), max_length
        acts = [
            _Act("", dialogue.turns[:number], turn, dialogue.origin)
            for dialogue in after_skipping(read_dialogues(path, format, encoding), skip)[:limit]
            for number, turn in enumerate(dialogue.turns[:max_turns])
        ]
        if requests:
            self.acts = [
                acts[number * len(acts) // requests]._replace(
                    action=rules[number % len(rules)].action, response=""
                )
                for number in range(requests)
            ]
            return
        self.acts = [
            act._replace(action=action)
            for act in acts
            if (action := action_of(act.response, rules))
        ]
        if not self.acts:
            raise UserError(f"no turn of {path} matches a rule. Give rules that suit it.")
        log.info("%s: the keyword stand-in finds an action in %d turns.", path.name, len(self.acts))

    def examples(self, model: Model) -> list[Example]:
        return _examples(model, self.acts, self.max_length, stand_in=True)


@register("stage", "list_actions")
@attrs.frozen
class ListActions(QuickStage):
    """Notes the actions of a data set, which `fw chat` then offers."""

    data: DataKey
    """The data set that has the actions."""

    keeps_shape = True

    def run(self, context: StageContext) -> dict[str, Any]:
        examples = context.examples(self.data)
        actions = sorted(set(actions_in(examples)))
        if not any(each.target_text for each in examples):
            raise UserError("requests have no responses to train on. Remove that key.", ".data")
        listed = {"actions": actions, "stand_in": any(e.extra.get("stand_in") for e in examples)}
        context.runtime.ranks.on_main(lambda: write_json(context.folder / ACTIONS_FILE, listed))
        return {"stand_in_actions" if listed["stand_in"] else "actions": len(actions)}


def actions_in(examples: Sequence[Example]) -> list[str]:
    if any("action" not in each.extra for each in examples):
        raise UserError("it has no actions. Read it as 'actions' or 'stand_in_actions'.", ".data")
    return [each.extra["action"] for each in examples]
