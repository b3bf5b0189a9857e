"""The one rule that turns text into token ids, for training and for generation alike."""

import sys
from collections.abc import Sequence
from functools import cached_property, partial
from itertools import dropwhile
from typing import Any, ClassVar

import attrs

from fw.config import UserError
from fw.core.building import conditions
from fw.core.examples import Example, Tokens
from fw.core.long_texts import tokenize_in_pieces
from fw.core.tokenizer_habits import Habits, Marks, marks_of, with_marks


@attrs.frozen(slots=False)
class TextFormat:
    tokenizer: Any
    """A `transformers` tokenizer."""
    joined: bool = True
    """Whether prompt and target are one sequence, or go to an encoder and a decoder."""
    max_length: int | None = None
    """How many positions the model has, if it has a limit."""
    prompt_prefix: str = attrs.field(default="", kw_only=True)
    """Text that goes before every prompt that is not empty."""
    _rules: int = attrs.field(factory=lambda: conditions().rules, kw_only=True, repr=False)

    unwritable_advice: ClassVar[str] = "An add_tokens stage can give it the missing characters."

    @property
    def end(self) -> int:
        return int(self.tokenizer.eos_token_id)

    @property
    def start(self) -> int:
        """What the first token of a text is predicted from."""
        begin = self.tokenizer.bos_token_id
        return self.end if begin is None else int(begin)

    def tokenize(self, texts: Sequence[str], plain: bool = False) -> list[Tokens]:
        """Without any start or end token. If `plain`, the name of a special token is just text."""
        return self._tokenize(texts, plain=plain)

    def decode(self, tokens: Sequence[int], prompt: str = "") -> str:
        """The text that goes on from `prompt`, without the marks that a decoder begins with."""
        if self._habits and self.joined and prompt:
            return self._habits.spell_continuation(tokens)
        own = list(dropwhile(self._target_marks[0].__contains__, tokens))
        return str(self.tokenizer.decode(own, clean_up_tokenization_spaces=False))

    def turns(self, example: Example) -> list[Example]:
        """The examples that one with several turns stands for. Any other stands for itself."""
        if not example.between:
            return [example]
        turns, prompt = [], example.prompt[:0]
        for read, target in example.parts():
            prompt += read
            texts = (
                self.decode(prompt),
                self.decode(target[:-1] if target[-1] == self.end else target),
            )
            turns.append(
                attrs.evolve(
                    example,
                    prompt=prompt,
                    target=target,
                    prompt_text=texts[0],
                    target_text=texts[1],
                    between=(),
                )
            )
            prompt += target
        return turns

    def unwritable(self, example: Example) -> list[str]:
        """The words of its target that the model has no tokens for."""
        if (unknown := self._unknown) is None or unknown not in example.target:
            return []
        words = example.target_text.split()
        return [w for w, ids in zip(words, self.tokenize(words), strict=True) if unknown in ids]

    def encode_prompts(self, texts: Sequence[str]) -> list[Tokens]:
        encoded = self.tokenize([text and self.prompt_prefix + text for text in texts])
        return [self._marked(ids, self._special_affixes) or (self.start,) for ids in encoded]

    def encode(
        self, prompts: Sequence[str], targets: Sequence[str], max_length: int | None = None
    ) -> list[Example]:
        """No token spans both prompt and target, and the target ends in end-of-text."""
        limit = self.limit(max_length)
        encoded = self.encode_prompts(prompts), self._encode_targets(prompts, targets)
        return [
            self.fit(Example(*parts), limit)
            for parts in zip(*encoded, prompts, targets, strict=True)
        ]

    def room_after(self, prompt: Tokens) -> int:
        """How many tokens can be generated for it before the model's positions run out."""
        if self.max_length is None:
            return sys.maxsize
        if self.joined:
            return self.max_length - len(prompt)
        return self.max_length if len(prompt) <= self.max_length else 0

    def limit(self, max_length: int | None) -> int | None:
        if max_length and self.max_length and max_length > self.max_length:
            raise UserError(
                f"{max_length} is more than the model's {self.max_length} positions. Lower it.",
                ".max_length",
            )
        return max_length or self.max_length

    def fit(self, example: Example, limit: int | None) -> Example:
        """Cut to `limit`. A target that is cut loses its end, end-of-text included.

        In one sequence the prompt gives way first, from its start, down to half the limit.
        An encoder's prompt has the whole limit to itself, and loses its end.
        """
        if limit is None or len(example) <= limit:
            return example
        prompt, (before, after) = example.prompt, self._special_affixes
        room = max(limit - len(example.target), limit // 2) if self.joined else limit
        if len(prompt) > room and self.joined:
            prompt = before + prompt[len(prompt) - room + len(before) :]
        elif len(prompt) > room:
            prompt = prompt[: room - len(after)] + after
        target = example.target[: limit - len(prompt) if self.joined else limit]
        cut = len(example) - len(prompt) - len(target)
        uncut = example.prompt if self.joined and prompt != example.prompt else None
        return attrs.evolve(example, prompt=prompt, target=target, cut=cut, uncut_prompt=uncut)

    def _tokenize(
        self, texts: Sequence[str], plain: bool = False, as_target: bool = False
    ) -> list[Tokens]:
        call = partial(
            self.tokenizer,
            add_special_tokens=False,
            split_special_tokens=plain,
            return_attention_mask=False,
            verbose=False,
        )

        def tokenize(some: list[str]) -> list[Tokens]:
            encoded = call(text_target=some) if as_target else call(some)
            return [tuple(ids) for ids in encoded["input_ids"]]

        return tokenize_in_pieces(tokenize, texts)

    def _encode_targets(self, prompts: Sequence[str], targets: Sequence[str]) -> list[Tokens]:
        if not self._habits:
            encoded = self.tokenize(targets)
        elif self.joined:
            encoded = self._habits.continuations(prompts, targets)
            # An empty prompt is the start token already.
            encoded = [
                ids[1:] if not prompt and ids[:1] == (self.start,) else ids
                for prompt, ids in zip(prompts, encoded, strict=True)
            ]
        else:
            encoded = self._tokenize(targets, as_target=True)
        return [self._marked(ids, self._target_marks) for ids in encoded]

    def _marked(self, ids: Tokens, marks: Marks) -> Tokens:
        return with_marks(ids, marks) if self._habits else marks[0] + ids + marks[1]

    def _with_marks_shown(self, tokens: Sequence[int], prompt: str) -> str:
        if self._habits and not self.joined:
            return self._habits.spell(tokens)
        return self.decode(tokens, prompt)

    def _lost_characters(self, example: Example) -> set[str]:
        """Apart from those that `unwritable` tells of."""
        if not self._habits:
            return set()
        lost = self._habits.lost(example.target_text)
        if lost and self._unknown in example.target:
            lost = {each for each in lost if self._unknown not in self.tokenize([each])[0]}
        return lost | self._habits.lost(example.prompt_text)

    @property
    def _empty_target(self) -> Tokens:
        return self._target_marks[0] + self._target_marks[1]

    @cached_property
    def _habits(self) -> Habits | None:
        """None for a format with tokens of its own, and for a model of the first release."""
        from transformers import PreTrainedTokenizerBase

        is_plain = type(self).tokenize is TextFormat.tokenize
        if self._rules > 1 and is_plain and isinstance(self.tokenizer, PreTrainedTokenizerBase):
            return Habits(self.tokenizer, self.tokenize)
        return None

    @cached_property
    def _target_marks(self) -> Marks:
        if self.joined or not self._habits:
            return (), (self.end,)
        before, after = marks_of(self.tokenizer(text_target="a", return_special_tokens_mask=True))
        return before, after if self.end in after else (*after, self.end)

    @cached_property
    def _unknown(self) -> int | None:
        unknown: int | None = getattr(self.tokenizer, "unk_token_id", None)
        return None if unknown == self.end else unknown

    @cached_property
    def _special_affixes(self) -> tuple[Tokens, Tokens]:
        """The special tokens that the tokenizer puts before and after a text."""
        before, after = marks_of(self.tokenizer("a", return_special_tokens_mask=True))
        return before, () if self.joined else after
