"""The sequences: `C Q [ANS] A` to solve a task, and `[GEN] C Q [ANS] A` to make examples of it."""

from collections.abc import Sequence
from functools import cached_property

import attrs

from fw import Example, UserError
from fw.core import TextFormat, Tokens

ANSWER = "[ANS]"


def generation_token(number: int) -> str:
    return f"[GEN_{number}]"


@attrs.frozen(slots=False)
class TaskFormat(TextFormat):
    """Ends every prompt with `question` and [ANS]. One position is kept free for [GEN]."""

    question: str = ""

    def token(self, name: str) -> int:
        return int(self.tokenizer.convert_tokens_to_ids(name))

    @cached_property
    def opening(self) -> Tokens:
        """What the tokenizer puts before every text, such as Llama's start token."""
        [framed], [bare] = super().encode_prompts(["a"]), self.tokenize(["a"])
        return framed[: len(framed) - len(bare)]

    @cached_property
    def closing(self) -> Tokens:
        return (*self.tokenize([self.question])[0], self.token(ANSWER))

    @cached_property
    def _special(self) -> set[int]:
        return {id_ for id_, token in self.tokenizer.added_tokens_decoder.items() if token.special}

    def encode_prompts(self, texts: Sequence[str]) -> list[Tokens]:
        return [self.opening + ids + self.closing for ids in self.tokenize(texts)]

    def frame_turn(self, prompt: Tokens, reply: Tokens) -> tuple[Tokens, Tokens]:
        """Without the template's special tokens, which would end a replay sample early."""
        asked, answer = (
            tuple(t for t in each if t not in self._special) for each in (prompt, reply)
        )
        return self.opening + asked + self.closing, (*answer, self.end)

    def limit(self, max_length: int | None) -> int | None:
        limit = super().limit(max_length)
        return limit - 1 if limit and limit == self.max_length else limit

    def fit(self, example: Example, limit: int | None) -> Example:
        """The context gives way, from its end. Only an answer too long by itself is cut.

        An eighth of the limit is always left for the answer, so that every prompt can be decoded.
        """
        if limit is None:
            return example
        least, most = len(self.opening + self.closing) + 1, limit - limit // 8
        if least > most:
            raise UserError(f"the question leaves no room in {limit} tokens. Shorten it.")
        asked = self._shortened(example.prompt, most)
        room = limit - len(example.target)
        prompt = self._shortened(asked, room if room >= least else max(least, limit // 2))
        target = example.target[: limit - len(prompt)]
        cut = len(example) - len(prompt) - len(target)
        uncut = asked if asked != prompt else None
        return attrs.evolve(example, prompt=prompt, target=target, cut=cut, uncut_prompt=uncut)

    def _shortened(self, prompt: Tokens, room: int) -> Tokens:
        return prompt if len(prompt) <= room else prompt[: room - len(self.closing)] + self.closing
