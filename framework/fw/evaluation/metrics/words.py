"""Finding words in any script."""

import unicodedata

import regex

# "Complex_Context" is Unicode's name for Thai, Lao, Khmer, Burmese and their kin.
_UNSPACED = regex.compile(
    r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Tibetan}\p{Yi}\p{Line_Break=Complex_Context}\u30fc]\p{M}*"
)


def spaced(text: str) -> str:
    """In NFC, with spaces round each character of a script that puts none between its words."""
    return str(_UNSPACED.sub(r" \g<0> ", unicodedata.normalize("NFC", text)))


def split_words(text: str) -> list[str]:
    """Splits at white space. In a script without spaces, such as Chinese, a character is a word."""
    return spaced(text).split()
