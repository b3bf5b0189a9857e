"""Tokenising any amount of text in bounded memory, to the very tokens that one call would give.

A tokenizer needs some 200 bytes for each character that it is given at once.
"""

import re
from collections.abc import Callable, Sequence
from itertools import chain, islice, pairwise

from fw.base.grouping import groups_of
from fw.core.examples import Tokens

Tokenize = Callable[[list[str]], list[Tokens]]

_MAX_CHARACTERS, _MAX_TEXTS = 2**19, 10_000
_PIECE, _CONTEXT, _TRIES = 2**16, 1000, 10
_END_OF_WORD = re.compile(r"(?<=\S)\s")


def tokenize_in_pieces(tokenize: Tokenize, texts: Sequence[str]) -> list[Tokens]:
    encoded = []
    for group in groups_of(texts, len, _MAX_CHARACTERS, _MAX_TEXTS):
        is_long = len(group[0]) > _MAX_CHARACTERS
        encoded += [_tokenize_long(tokenize, group[0])] if is_long else tokenize(group)
    return encoded


def _tokenize_long(tokenize: Tokenize, text: str) -> Tokens:
    """Each piece is read after the end of the one before, whose tokens are then taken off."""
    places = range(_PIECE, len(text) - 2 * _CONTEXT, _PIECE)
    cuts = filter(None, (_find_cut(tokenize, text, place) for place in places))
    spans = pairwise([0, *cuts, len(text)])
    tokens: list[int] = []
    for group in groups_of(spans, lambda span: span[1] - span[0], _MAX_CHARACTERS, _MAX_TEXTS):
        leads = tokenize([text[max(start - _CONTEXT, 0) : start] for start, _ in group])
        pieces = tokenize([text[max(start - _CONTEXT, 0) : end] for start, end in group])
        for lead, piece in zip(leads, pieces, strict=True):
            if piece[: len(lead)] != lead:  # this tokenizer looks far ahead
                return tokenize([text])[0]
            tokens += piece[len(lead) :]
    return tuple(tokens)


def _find_cut(tokenize: Tokenize, text: str, place: int) -> int | None:
    """A position near `place` where what follows does not change the tokens of what came before."""
    word_ends = (found.start() for found in _END_OF_WORD.finditer(text, place, place + _CONTEXT))
    for cut in chain(islice(word_ends, _TRIES), range(place, place + _TRIES)):
        # From two starts, since a long run of one character is divided from where it begins.
        starts = (cut - _CONTEXT, cut - _CONTEXT + 1)
        leads = tokenize([text[start:cut] for start in starts])
        longer = tokenize([text[start : cut + _CONTEXT] for start in starts])
        pairs = zip(leads, longer, strict=True)
        if all(0 < len(lead) < len(both) and both[: len(lead)] == lead for lead, both in pairs):
            return cut
    return None
