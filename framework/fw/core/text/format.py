"""The one rule that turns text into a tokenizer's ids, for training and generation alike."""

import datetime
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from itertools import chain, dropwhile, takewhile
from typing import Any, ClassVar, Literal

import attrs

from fw.config import UserError
from fw.core.examples import Example, Tokens
from fw.core.text.chat_template import ChatTemplate
from fw.core.text.escapes import MARK, Spellings, special_tokens
from fw.core.text.long_texts import tokenize_in_pieces
from fw.core.text.protocol import TextProtocol
from fw.core.text.tokenizer_traits import Marks, TokenizerTraits, marks_of, with_marks


@attrs.frozen(slots=False)
class TextFormat(TextProtocol):
    """Turns texts into a model's examples, and its tokens back into text, with a tokenizer."""

    tokenizer: Any
    """A `transformers` tokenizer."""
    joined: bool = True
    max_length: int | None = None
    prompt_prefix: str = attrs.field(default="", kw_only=True)
    """Text that goes before every prompt that is not empty."""
    split: Literal["in_context", "apart"] = attrs.field(default="in_context", kw_only=True)
    """Whether a target gets the tokens that it has after its prompt, or those that it has alone."""
    stops_at_turn_end: bool = attrs.field(default=True, kw_only=True)
    """Whether the token that ends a turn in its chat template also ends an output."""
    keeps_ending: bool = attrs.field(default=False, kw_only=True)
    """Whether an encoder's prompt that is cut keeps the special tokens that end it."""
    today: str = attrs.field(
        factory=lambda: datetime.date.today().isoformat(), kw_only=True, repr=False
    )
    """For a chat template that writes the date. A saved model keeps it, or no run could resume."""

    unwritable_advice: ClassVar[str] = "An add_tokens stage can give it the missing characters."

    @property
    def end(self) -> int:
        end = self.tokenizer.eos_token_id
        return int(self.tokenizer.sep_token_id if end is None else end)

    @property
    def start(self) -> int:
        begin = self.tokenizer.bos_token_id
        if begin is None and self.tokenizer.eos_token_id is None:  # BERT and its kin
            begin = self.tokenizer.cls_token_id
        return self.end if begin is None else int(begin)

    @property
    def prompt_marks(self) -> Marks:
        return self._special_affixes

    def tokenize(self, texts: Sequence[str], plain: bool = False) -> list[Tokens]:
        return self._tokenize(texts, plain=plain)

    @cached_property
    def spellings(self) -> Spellings:
        has_own_tokens = type(self).tokenize is not TextFormat.tokenize
        return Spellings(() if has_own_tokens else special_tokens(self.tokenizer))

    def decode(self, tokens: Sequence[int], prompt: str = "") -> str:
        """The text that goes on from `prompt`, without the marks that a decoder begins with."""
        if self._traits and self.joined and prompt:
            return self._traits.spell_continuation(tokens)
        own = list(dropwhile(self.target_marks[0].__contains__, tokens))
        return str(self.tokenizer.decode(own, clean_up_tokenization_spaces=False))

    def get_vocab(self) -> Mapping[str, int]:
        vocabulary: Mapping[str, int] = self.tokenizer.get_vocab()
        return vocabulary

    def unwritable(self, example: Example) -> list[str]:
        if (unknown := self.unknown_token_id) is None or unknown not in example.target:
            return []
        # In a model's own output, the unknown token stands for itself, and so its word comes back.
        kept = set(self.decode([each for each in example.target if each != self.end]).split())
        words = [each for each in example.target_text.split() if each not in kept]
        tokens = self.tokenize(words) if words else []
        return [word for word, ids in zip(words, tokens, strict=True) if unknown in ids]

    def unknown_share(self, example: Example) -> float:
        tokens = example.prompt if len(example.prompt) > 1 else example.target
        return tokens.count(self.unknown_token_id) / max(1, len(tokens))

    def encode_prompts(self, texts: Sequence[str]) -> list[Tokens]:
        encoded = self.tokenize([text and self.prompt_prefix + text for text in texts])
        return [self.with_marks(ids, self._special_affixes) or (self.start,) for ids in encoded]

    def frame_turn(self, prompt: Tokens, reply: Tokens) -> tuple[Tokens, Tokens]:
        """For a format with sequences of its own: what it makes of a chat template's tokens."""
        return prompt, reply

    @cached_property
    def chat_renderer(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self.tokenize, self.frame_turn, self.end, self.today)

    @cached_property
    def end_tokens(self) -> set[int]:
        turn_end = self.chat_renderer.end if self.stops_at_turn_end and has_template(self) else None
        return {self.end} if turn_end is None else {self.end, turn_end}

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

        firsts = tokenize_in_pieces(tokenize, [text.partition(MARK)[0] for text in texts])
        return [
            first + self._after_marks(text) if MARK in text else first
            for first, text in zip(firsts, texts, strict=True)
        ]

    def _ending(self, prompt: Tokens, most: int) -> Tokens:
        if not self.keeps_ending:
            return ()
        count = min(len(list(takewhile(self._special_ids.__contains__, reversed(prompt)))), most)
        return prompt[-count:] if count > len(self.prompt_marks[1]) else ()

    @cached_property
    def _special_ids(self) -> set[int]:
        added = {n for n, token in self.tokenizer.added_tokens_decoder.items() if token.special}
        return {n for n in (*added, *self.tokenizer.all_special_ids) if n != self.unknown_token_id}

    def _after_marks(self, text: str) -> Tokens:
        pieces = text.split(MARK)[1:]
        return tuple(chain(*self._joints.continuations(["a"] * len(pieces), pieces)))

    def whole_targets(self, prompts: Sequence[str], targets: Sequence[str]) -> list[Tokens]:
        if not self._traits:
            encoded = self.tokenize(targets)
        elif self.joined:
            encoded = self._traits.continuations(prompts, targets)
            # An empty prompt is the start token already.
            encoded = [
                ids[1:] if not prompt and ids[:1] == (self.start,) else ids
                for prompt, ids in zip(prompts, encoded, strict=True)
            ]
        else:
            encoded = self._tokenize(targets, as_target=True)
        return [self.with_marks(ids, self.target_marks) for ids in encoded]

    def with_marks(self, ids: Tokens, marks: Marks) -> Tokens:
        return with_marks(ids, marks) if self._traits else marks[0] + ids + marks[1]

    def decode_with_marks(self, tokens: Sequence[int], prompt: str) -> str:
        if self._traits and not self.joined:
            return self._traits.spell(tokens)
        return self.decode(tokens, prompt)

    @cached_property
    def _traits(self) -> TokenizerTraits | None:
        """None for a format with tokens of its own, or one that splits texts apart."""
        from transformers import PreTrainedTokenizerBase

        is_plain = type(self).tokenize is TextFormat.tokenize and self.split != "apart"
        is_known = is_plain and isinstance(self.tokenizer, PreTrainedTokenizerBase)
        return self._joints if is_known else None

    @cached_property
    def _joints(self) -> TokenizerTraits:
        return TokenizerTraits(self.tokenizer, self.tokenize)

    @cached_property
    def target_marks(self) -> Marks:
        if self.joined or not self._traits:
            return (), (self.end,)
        before, after = marks_of(self.tokenizer(text_target="a", return_special_tokens_mask=True))
        return before, after if self.end in after else (*after, self.end)

    @cached_property
    def unknown_token_id(self) -> int | None:
        unknown: int | None = getattr(self.tokenizer, "unk_token_id", None)
        return None if unknown == self.end else unknown

    @cached_property
    def _special_affixes(self) -> tuple[Tokens, Tokens]:
        """The special tokens that the tokenizer puts before and after a text."""
        before, after = marks_of(self.tokenizer("a", return_special_tokens_mask=True))
        return before, () if self.joined else after


def target_marks(text: TextProtocol) -> Marks:
    return text.target_marks if isinstance(text, TextFormat) else ((), (text.end,))


def encode_targets(
    text: TextProtocol, prompts: Sequence[str], targets: Sequence[str]
) -> list[Tokens]:
    return text.whole_targets(prompts, targets)


def has_no_targets(text: TextProtocol, examples: Sequence[Example]) -> bool:
    """Whether they are prompts alone, whose targets are just the marks round an empty text."""
    before, after = target_marks(text)
    return all(example.target == before + after for example in examples)


def require_target(example: Example) -> None:
    """Refuses one that is only a holder of several texts."""
    if example.variants and not example.target:
        raise UserError(
            f"{example.where} has the texts {', '.join(example.variants)}, and no target for a "
            "language model. Use a model with name: 'embedder', or an objective that reads them."
        )


def asks_for_reply(text: object, prompt: Tokens) -> bool:
    """Whether it ends as the chat template ends a user's message."""
    ending = (
        chat_template(text).asking if isinstance(text, TextFormat) and has_template(text) else ()
    )
    return bool(ending) and prompt[-len(ending) :] == ending


def has_template(text: TextProtocol) -> bool:
    return isinstance(text, TextFormat) and bool(getattr(text.tokenizer, "chat_template", None))


def chat_template(text: TextProtocol) -> ChatTemplate:
    if not isinstance(text, TextFormat):
        raise UserError("this model has no tokenizer, and so no chat template. Use a causal_lm.")
    return text.chat_renderer
