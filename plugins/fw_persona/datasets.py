"""Dialogues as examples, each turn conditioned on its own speaker's persona."""

import logging
import random
from collections.abc import Sequence
from pathlib import Path

import attrs

from fw import Example, Model, UserError, register
from fw.config import Count, Natural, located
from fw_persona.formatter import Formatter
from fw_persona.readers import Dialogue, DialogueFormat, after_skipping, read_dialogues

log = logging.getLogger("fw.persona")


@register("dataset", "dialogues")
class Dialogues:
    """The first `max_turns` turns of `limit` dialogues after `skip`, where the persona is known.

    `joined` scores a speaker's turns in one sequence, with the same loss. `also_second` adds each
    dialogue without its opening, if only its first speaker has a persona. `shuffle_personas` gives
    each speaker someone else's, as a control.

    Args:
        path: A file of dialogues.
        format: The form of that file. By default its extension tells.
        limit: Only this many of the first dialogues are read.
        skip: This many of the first dialogues are left out.
        max_length: A longer context loses its oldest turns. By default, one over the model's limit
            is an error.
        joined: Whether a speaker's turns are scored in one sequence, which is faster and has the
            same loss.
        also_second: Whether to add each dialogue without its opening, so that the persona also
            speaks second. By default it is done if no second speaker has a persona.
        shuffle_personas: Whether each speaker gets someone else's persona, as a control.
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
        joined: bool = True,
        also_second: bool | None = None,
        shuffle_personas: bool = False,
        encoding: str | None = None,
        skip: Natural = 0,
    ) -> None:
        dialogues = read_dialogues(path, format, encoding)
        if shuffle_personas:
            dialogues = _with_other_personas(dialogues)
        self.dialogues = dialogues = after_skipping(dialogues, skip)[:limit]
        if also_second is None:  # the bot of a chat speaks second
            also_second = not any(each.personas[1] for each in dialogues)
        if also_second:
            alone = [each for each in dialogues if each.personas[0] and not each.personas[1]]
            self.dialogues = dialogues + [each.without_opening() for each in alone]
        if not any(facts for each in dialogues for facts in each.personas):
            raise UserError(
                f'no speaker in {path} has a persona. Give it as lines of "your persona:", '
                'a list named "persona", or a system message.'
            )
        self.path, self.joined = path, joined
        self.max_turns, self.max_length = max_turns, max_length

    def examples(self, model: Model) -> list[Example]:
        formatter, examples, used = Formatter(model, self.max_length), [], 0
        for dialogue in self.dialogues:
            turns = formatter.turns(dialogue.turns[: self.max_turns])
            for speaker, facts in enumerate(dialogue.personas):
                scored = range(speaker, len(turns), 2) if facts else ()
                prefix = formatter.persona_prefix(speaker, facts)
                with located(dialogue.origin):
                    own = formatter.examples(prefix, turns, scored, self.joined)
                domain = " ".join(sorted(facts))
                examples += [
                    attrs.evolve(each, domain=domain, origin=dialogue.origin) for each in own
                ]
                used += len(scored)
        total = sum(len(each.turns) for each in self.dialogues)
        kept = sum(len(each.turns[: self.max_turns]) for each in self.dialogues)
        log.info(
            "%s: %d dialogues, %d turns scored; %d have no persona, and %d are past max_turns.",
            self.path.name,
            len(self.dialogues),
            used,
            kept - used,
            total - kept,
        )
        return examples


def _with_other_personas(dialogues: Sequence[Dialogue]) -> list[Dialogue]:
    """Personas recur with small changes, so the other one must share no fact."""
    pool = [facts for each in dialogues for facts in each.personas if facts]
    generator = random.Random(0)

    def other(facts: Sequence[str], origin: str) -> Sequence[str]:
        start = generator.randrange(len(pool))
        for offset in range(len(pool)):
            if set(facts).isdisjoint(candidate := pool[(start + offset) % len(pool)]):
                return candidate
        problem = f"every persona shares a fact with one at {origin}, so none can take its place."
        raise UserError(problem, ".shuffle_personas")

    return [
        attrs.evolve(each, personas=(a and other(a, each.origin), b and other(b, each.origin)))
        for each in dialogues
        for a, b in [each.personas]
    ]
