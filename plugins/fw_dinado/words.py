"""Oracles that look for words."""

import functools
import re
from collections.abc import Sequence

import attrs

from fw import UserError, register
from fw.config import import_extra
from fw.evaluation import split_words


def words_of(text: str) -> list[str]:
    """Runs of letters and digits, in lower case."""
    return re.findall(r"[^\W_]+", " ".join(split_words(text.lower())))


@functools.cache
def _inflections(word: str) -> frozenset[str]:
    by_tag = import_extra("lemminflect", "dinado").getAllInflections(word)
    return frozenset({word, *(form for forms in by_tag.values() for form in forms)})


def _occurs(phrase: str, words: Sequence[str], inflect: bool) -> bool:
    forms = [_inflections(word) if inflect else {word} for word in words_of(phrase)]
    return any(
        all(word in allowed for word, allowed in zip(words[start:], forms, strict=False))
        for start in range(len(words) - len(forms) + 1)
    )


def covered(prompt: str, text: str) -> list[bool]:
    """For each concept of the prompt, whether the text has it in some inflection."""
    concepts, words = [part for part in prompt.split() if words_of(part)], words_of(text)
    if not concepts:
        raise UserError(f"the prompt {prompt!r} names no concept.")
    return [_occurs(concept, words, inflect=True) for concept in concepts]


@register("oracle", "concepts")
class Concepts:
    """Accepts a text that has every word of its prompt, or an inflection of it."""

    def __init__(self) -> None:
        import_extra("lemminflect", "dinado")

    def __call__(self, prompt: str, text: str) -> bool:
        return all(covered(prompt, text))


@register("oracle", "words")
@attrs.frozen(kw_only=True)
class Words:
    """Accepts a text with all `required` words or phrases and no `banned` one, in any case."""

    required: Sequence[str] = ()
    """The words or phrases that a text must all have."""
    banned: Sequence[str] = ()
    """The words or phrases of which it may have none."""
    inflect: bool = False
    """Whether a word's inflections count as that word."""

    def __attrs_post_init__(self) -> None:
        if not (self.required or self.banned):
            raise UserError("give required words, banned words, or both.")
        for phrase in (*self.required, *self.banned):
            if not re.fullmatch(r"[^\W_]+([\s'\u2019-]+[^\W_]+)*", phrase.strip()):
                raise UserError(f"{phrase!r} is not made of words. For symbols, use 'regex'.")
        if self.inflect:
            import_extra("lemminflect", "dinado")

    def __call__(self, prompt: str, text: str) -> bool:
        has = functools.partial(_occurs, words=words_of(text), inflect=self.inflect)
        return all(map(has, self.required)) and not any(map(has, self.banned))
