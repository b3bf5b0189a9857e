"""What a `transformers` tokenizer does to a text besides splitting it, found by trying it."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from fw.core.examples import Tokens

Marks = tuple[Tokens, Tokens]
"""The special tokens before and after a text."""
Tokenize = Callable[[Sequence[str]], list[Tokens]]

_ANCHORS = ("§", "\n")
"""Characters that seldom merge with what follows them."""


def marks_of(encoded: Any) -> Marks:
    """From an encoding with its `special_tokens_mask`."""
    ids, special = tuple(encoded["input_ids"]), encoded["special_tokens_mask"]
    first, last = special.index(0), len(special) - special[::-1].index(0)
    return ids[:first], ids[last:]


def with_marks(ids: Tokens, marks: Marks) -> Tokens:
    """Adds those that the text does not spell out itself."""
    before, after = marks
    start, end = ids[: len(before)], ids[len(before) :][-len(after) :] or ids[-1:]
    return (
        *(mark for mark in before if mark not in start),
        *ids,
        *(mark for mark in after if mark not in end),
    )


class TokenizerTraits:
    def __init__(self, tokenizer: Any, tokenize: Tokenize) -> None:
        self._tokenizer, self._tokenize = tokenizer, tokenize

    def spell(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False))

    def spell_continuation(self, tokens: Sequence[int]) -> str:
        """With the space at its start, which SentencePiece drops at the start of a text."""
        if not self._adds_space:
            return self.spell(tokens)
        return self.spell([*self._word, *tokens]).removeprefix(self.spell(self._word))

    def continuations(self, prompts: Sequence[str], targets: Sequence[str]) -> list[Tokens]:
        """Each target's tokens as they are after its prompt, and not at the start of a text."""
        if not self._adds_space:
            return self._tokenize(targets)
        found = self._after(prompts, targets)
        # A token may span both, as after a prompt that ends in a space or in half a word.
        for anchor in (*_ANCHORS, ""):
            if missing := [number for number, ids in enumerate(found) if ids is None]:
                again = self._after([anchor] * len(missing), [targets[n] for n in missing])
                for number, ids in zip(missing, again, strict=True):
                    found[number] = ids
        return [ids or () for ids in found]

    def _after(self, prompts: Sequence[str], targets: Sequence[str]) -> list[Tokens | None]:
        wholes = self._tokenize([a + b for a, b in zip(prompts, targets, strict=True)])
        pairs = zip(self._tokenize(prompts), wholes, strict=True)
        return [whole[len(own) :] if whole[: len(own)] == own else None for own, whole in pairs]

    @cached_property
    def _word(self) -> Tokens:
        return self._tokenize(["a"])[0]

    @cached_property
    def _adds_space(self) -> bool:
        return self.spell(self._word * 2) != "aa"
