"""The one rule that turns a conversation into token ids, for training and for chat alike."""

import sys
from collections.abc import Sequence
from itertools import chain, pairwise

from fw import Example, Model, UserError
from fw.core import TextFormat, Tokens

SEPARATOR, START, ACTION = "<|sep|>", "<|start|>", "<|act|>"
SPEAKERS = ("<|p1|>", "<|p2|>")
CONTROL_TOKENS = (SEPARATOR, START, *SPEAKERS, ACTION)
REPLY_TOKENS = 48
"""The room that is left for a turn that the model writes."""


class Formatter:
    """Whatever people typed is plain text, even if it spells a control token."""

    def __init__(self, model: Model, max_length: int | None = None) -> None:
        if not (isinstance(model.text, TextFormat) and model.text.joined):
            raise UserError("a dialogue is one sequence, so it needs a causal_lm.")
        self.text = model.text
        self.limit = self.text.limit(max_length)
        known = self.text.tokenizer.get_added_vocab()
        if missing := [token for token in CONTROL_TOKENS if token not in known]:
            raise UserError(
                f"the model lacks the tokens {' '.join(missing)}. Train it with persona.libsonnet, "
                "or put an add_tokens stage first."
            )
        self._ids: dict[str, int] = {token: known[token] for token in CONTROL_TOKENS}
        if set(self._ids.values()) & {*chain(*self.text.tokenize(CONTROL_TOKENS, plain=True))}:
            raise UserError("typed text could pass for a control token. Add them as special ones.")

    def turns(self, texts: Sequence[str]) -> list[Tokens]:
        """Each with its end-of-text."""
        return [(*ids, self.text.end) for ids in self.text.tokenize(texts, plain=True)]

    def persona_prefix(self, speaker: int, facts: Sequence[str]) -> Tokens:
        """Whoever speaks first is speaker 0 here, and <|p1|> in the text."""
        closing = self._ids[SEPARATOR], self._ids[START]
        return (self._ids[SPEAKERS[speaker]], *chain(*self.turns(facts)), *closing)

    def action_prefix(self, action: str) -> Tokens:
        [words] = self.text.tokenize([f" {action}"], plain=True)
        return (self._ids[ACTION], *words, *self.persona_prefix(0, []))

    def oldest_kept(self, prefix: Tokens, history: Sequence[Tokens], reply_length: int) -> int:
        """How many of the oldest turns must go, to leave room for the prefix and the reply."""
        if self.limit is None:
            return 0
        if (room := self.limit - len(prefix) - reply_length) < 0:
            raise UserError(
                f"the persona or action ({len(prefix)} tokens) and the reply ({reply_length}) are "
                f"over the limit of {self.limit}. Shorten them, or raise the limit."
            )
        return _oldest_within(history, room)

    def examples(
        self, prefix: Tokens, turns: Sequence[Tokens], scored: Sequence[int], joined: bool = False
    ) -> list[Example]:
        """One for each of the `scored` turns. If `joined`, one for all whose contexts nest."""
        groups: list[tuple[int, int, list[int]]] = []
        for turn in scored:
            first = self.oldest_kept(prefix, turns[:turn], len(turns[turn]))
            to_write = self._oldest_to_write(prefix, turns[:turn])
            if joined and groups and groups[-1][:2] == (first, first) and to_write == first:
                groups[-1][2].append(turn)
            else:
                groups.append((first, to_write, [turn]))
        return [self._example(prefix, turns, *group) for group in groups]

    def _oldest_to_write(self, prefix: Tokens, history: Sequence[Tokens]) -> int:
        """For generation, whose context must not depend on the length of the real reply."""
        positions = self.text.max_length or sys.maxsize
        room = positions - len(prefix) - min(REPLY_TOKENS, positions // 4)
        return max(self.oldest_kept(prefix, history, 1), _oldest_within(history, room))

    def _example(
        self, prefix: Tokens, turns: Sequence[Tokens], first: int, to_write: int, scored: list[int]
    ) -> Example:
        prompt, target, between = (*prefix, *chain(*turns[first : scored[0]])), turns[scored[0]], []
        for before, turn in pairwise(scored):
            between.append((len(target), tuple(chain(*turns[before + 1 : turn]))))
            target += turns[turn]
        texts = self.text.decode(prompt), self.text.decode(turns[scored[0]][:-1])
        cut = sum(map(len, turns[:first]))
        uncut = None if to_write == first else (*prefix, *chain(*turns[to_write : scored[0]]))
        return Example(prompt, target, *texts, cut=cut, uncut_prompt=uncut, between=tuple(between))


def _oldest_within(history: Sequence[Tokens], room: int) -> int:
    first = len(history)
    while first and len(history[first - 1]) <= room:
        first -= 1
        room -= len(history[first])
    return first
