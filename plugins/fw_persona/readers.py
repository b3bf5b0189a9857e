"""Reading dialogues: ParlAI text, lists of pairs, and messages with roles."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import attrs

from fw import UserError
from fw.data import Row, detect_format, read_lines, read_rows

DialogueFormat = Literal["parlai", "json", "jsonl"]

SILENCE = "__SILENCE__"
_PERSONA_MARKS = ("partner's persona:", "your persona:")


@attrs.frozen
class Dialogue:
    personas: tuple[Sequence[str], Sequence[str]]
    """The facts of whoever speaks first, and of the other. One that is not known has none."""
    turns: Sequence[str]
    origin: str

    def without_opening(self) -> "Dialogue":
        return Dialogue((self.personas[1], self.personas[0]), self.turns[1:], self.origin)


def read_dialogues(
    path: Path, format: DialogueFormat | None = None, encoding: str | None = None
) -> list[Dialogue]:
    if format == "parlai" or not (format or detect_format(path, encoding) in ("json", "parquet")):
        dialogues = list(_parlai(path, encoding))
    else:
        dialogues = list(map(_from_row, read_rows(path, format, encoding=encoding)))
    if not dialogues:
        raise UserError(f"{path} has no dialogues.")
    return dialogues


def after_skipping(dialogues: list[Dialogue], skip: int) -> list[Dialogue]:
    if skip >= len(dialogues):
        raise UserError(f"there are only {len(dialogues)} dialogues. Lower it.", ".skip")
    return dialogues[skip:]


def _dialogue(
    partner: Sequence[str], own: Sequence[str], turns: Sequence[tuple[str, str]], origin: str
) -> Dialogue:
    """The partner speaks first, if only with silence. Each turn comes with its own origin."""
    for number, (text, where) in enumerate(turns):
        if not text.strip():
            raise UserError(
                f"{where} has an empty turn. Fill it in, or end the dialogue before it."
            )
        if number and text.strip() == SILENCE:
            raise UserError(f"{where} has {SILENCE}, which may only open a dialogue.")
    dialogue = Dialogue((partner, own), [text.strip() for text, _ in turns], origin)
    if dialogue.turns[:1] == [SILENCE]:
        dialogue = dialogue.without_opening()
    if not dialogue.turns:
        raise UserError(f"{origin} begins a dialogue that has no turns. Add them, or remove it.")
    return dialogue


def _parlai(path: Path, encoding: str | None) -> Iterator[Dialogue]:
    blocks: list[list[tuple[str, str]]] = []
    for line_number, line in enumerate(read_lines(path, encoding), 1):
        origin = f"{path}:{line_number}"
        if not line.strip():
            continue
        if not (numbered := re.fullmatch(r"([0-9]{1,9}) (.*)", line)):
            raise UserError(
                f"{origin} does not start with a number and a space, as ParlAI text does."
            )
        number, expected = int(numbered[1]), len(blocks[-1]) + 1 if blocks else 1
        if number not in (1, expected):
            raise UserError(
                f"{origin} is numbered {number}, not {expected}. Is a line missing? "
                "A new dialogue starts at 1."
            )
        if number == 1:
            blocks.append([])
        blocks[-1].append((numbered[2], origin))
    return map(_parlai_dialogue, blocks)


def _parlai_dialogue(lines: Sequence[tuple[str, str]]) -> Dialogue:
    personas: dict[str, list[str]] = {mark: [] for mark in _PERSONA_MARKS}
    turns: list[tuple[str, str]] = []
    for text, origin in lines:
        fields = text.rstrip().split("\t")
        mark = next((mark for mark in _PERSONA_MARKS if text.startswith(mark)), None)
        if mark is None and len(fields) > 1:
            if len(fields) > 4 or not re.fullmatch(r"[-+.\d\s]*", "".join(fields[2:3])):
                raise UserError(
                    f"{origin} has too many tabs. After a turn and its reply, only a reward and "
                    "the candidates may follow. Give further turns lines of their own."
                )
            turns += [(fields[0], origin), (fields[1], origin)]
            continue
        if mark is None:
            raise UserError(
                f"{origin} is neither a persona line nor a turn, a tab and its reply. "
                'A persona line starts with "your persona:" or "partner\'s persona:".'
            )
        if turns or not (fact := text.removeprefix(mark).strip()) or "\t" in fact:
            raise UserError(f"{origin}: a persona line has one fact, and comes before the turns.")
        personas[mark].append(fact)
    partner, own = personas.values()
    return _dialogue(partner, own, turns, lines[0][1])


def _is_texts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(each, str) for each in value)


def facts_in(value: str | Sequence[str]) -> list[str]:
    """A text has one to a line."""
    facts = value.splitlines() if isinstance(value, str) else value
    return [fact.strip() for fact in facts if fact.strip()]


def _persona(row: Row, key: str) -> list[str]:
    value = row.cells.get(key) or []
    if not (isinstance(value, str) or _is_texts(value)):
        raise UserError(f'{row.origin}: "{key}" must be a list of sentences.')
    return facts_in(value)


def _from_row(row: Row) -> Dialogue:
    partner, own = _persona(row, "partner_persona"), _persona(row, "persona")
    keys = [key for key in ("dialogue", "messages") if key in row.cells]
    if len(keys) != 1 or not isinstance(row.cells[keys[0]], list):
        raise UserError(f'{row.origin} needs one list, named "dialogue" or "messages".')
    if keys == ["messages"]:
        facts, turns = _messages(row)
        return _dialogue(partner, own + facts, turns, row.origin)
    turns = []
    for number, pair in enumerate(row.cells["dialogue"], 1):
        origin = f"{row.origin}, pair {number}"
        if not _is_texts(pair) or len(pair) != 2:
            raise UserError(f"{origin} must be two texts: the partner's turn, and the reply.")
        turns += [(text, origin) for text in pair]
    return _dialogue(partner, own, turns, row.origin)


def _messages(row: Row) -> tuple[list[str], list[tuple[str, str]]]:
    facts: list[str] = []
    turns: list[tuple[str, str]] = []
    for number, message in enumerate(row.cells["messages"], 1):
        origin = f"{row.origin}, message {number}"
        if not isinstance(message, dict) or not isinstance(message.get("content"), str):
            raise UserError(f'{origin} must be such as {{"role": "user", "content": "hello"}}.')
        role = message.get("role")
        if role == "system" and not turns:
            facts += facts_in(message["content"])
            continue
        if role == "assistant" and not turns:
            turns.append((SILENCE, origin))
        if role != (expected := ("user", "assistant")[len(turns) % 2]):
            raise UserError(
                f'{origin} has the role "{role}", not "{expected}". After any system messages, '
                "user and assistant take turns."
            )
        turns.append((message["content"], origin))
    return facts, turns
