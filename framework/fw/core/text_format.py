"""The one rule that turns text into token ids, for training and for generation alike."""

import sys
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar

import attrs

from fw.config import UserError
from fw.core.examples import Example, Tokens
from fw.core.long_texts import tokenize_in_pieces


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

        def tokenize(some: list[str]) -> list[Tokens]:
            encoded = self.tokenizer(
                some,
                add_special_tokens=False,
                split_special_tokens=plain,
                return_attention_mask=False,
                verbose=False,
            )
            return [tuple(ids) for ids in encoded["input_ids"]]

        return tokenize_in_pieces(tokenize, texts)

    def decode(self, tokens: Sequence[int], prompt: str = "") -> str:
        """`prompt` is for a subclass whose tokens can point into it."""
        return str(self.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False))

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
        before, after = self._special_affixes
        encoded = self.tokenize([text and self.prompt_prefix + text for text in texts])
        return [(before + ids + after) or (self.start,) for ids in encoded]

    def encode(
        self, prompts: Sequence[str], targets: Sequence[str], max_length: int | None = None
    ) -> list[Example]:
        """Tokenise prompt and target apart, so that no token spans both, and add end-of-text."""
        limit, end = self.limit(max_length), self.end
        encoded = zip(self.encode_prompts(prompts), self.tokenize(targets), strict=True)
        return [
            self.fit(Example(prompt, (*target, end), prompt_text, target_text), limit)
            for (prompt, target), prompt_text, target_text in zip(
                encoded, prompts, targets, strict=True
            )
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

    @cached_property
    def _unknown(self) -> int | None:
        unknown: int | None = getattr(self.tokenizer, "unk_token_id", None)
        return None if unknown == self.end else unknown

    @cached_property
    def _special_affixes(self) -> tuple[Tokens, Tokens]:
        """The special tokens that the tokenizer puts before and after a text."""
        encoded = self.tokenizer("a", return_special_tokens_mask=True)
        ids, special = tuple(encoded["input_ids"]), encoded["special_tokens_mask"]
        first, last = special.index(0), len(special) - special[::-1].index(0)
        return ids[:first], () if self.joined else ids[last:]
