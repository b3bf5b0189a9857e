"""The prompts of a run that the first release began, which must keep the tokens that it recorded.

Under a pretrained encoder, one integer held a word piece, and the word that began there.
"""

from collections.abc import Iterator

_SHIFT, _END, _NO_WORD = 2**32, 0, 1


def packed(word: int | None, piece: int) -> int:
    return (piece + 1) * _SHIFT + (_NO_WORD if word is None else word)


def unpacked(token: int, first_piece: int) -> Iterator[int]:
    """Any other token stays as it is."""
    piece, word = divmod(token, _SHIFT)
    if not piece or word != _NO_WORD:
        yield word
    if piece and word != _END:
        yield first_piece + piece - 1
