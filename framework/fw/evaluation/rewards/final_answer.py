"""Comparing the values of final answers: plain numbers here, and formulas by math-verify."""

import threading
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import regex

from fw.config import UserError, import_extra, register
from fw.core import Example
from fw.evaluation.rewards.rules import reference_of

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
# A hyphen straight after a word or a number is no sign, as in "5-3".
_NUMBER = regex.compile(
    rf"(?P<sign>(?<![\w)])[-\u2212])?[$€£]?(?P<top>(?:{_DIGITS})(?:[eE][-+]?\d\d?\b)?)"
    r"(?:/(?P<bottom>\d+))?"
)
_BOX = "\\boxed{"
# A box that the length limit or a stop has cut off ends with the text.
_BOXED = regex.compile(r"\\(?:boxed|fbox)\s*\{((?:[^{}]++|\{(?1)\})*+)")
_FORMULA = regex.compile(
    r"(?|\$\$?([^$]+)\$(?!\d)|\\\((.+?)\\\)|\\\[(.+?)\\\]"  # between delimiters, or between words
    r"|((?:\\[a-zA-Z]+|\\[^(\[]|(\{(?:[^{}]++|(?2))*+\})|(?<![a-zA-Z])[a-zA-Z](?![a-zA-Z])"
    r"|(?![.:;] |>>)[\d\p{Sm}\-*/^_.,:!()\[\] ])+))",
    regex.DOTALL,
)
_LAYOUT = {
    r"\\(?:text|mathrm|mbox)\s*\{[^{}\d]*\}(?:\^\{?\d\}?)?|\^\{?\\circ\}?": " ",  # units
    r"\\(?:text|math)[a-z]*\s*\{([^{}]*)\}": r"\1",
    r"\\(?:approx|[Rr]ightarrow|implies|therefore)": "=",
    r"\{,\}|,\\!": ",",
    r"(?<=\d)\\,(?=\d{3})|\\[$%]": "",
    r"\\(?:(?:begin|end)\{(?:align|equation)\w*\*?\}|q?quad|displaystyle|[,;! \\])": " ",
}
"""LaTeX that leaves a value as it is, with what takes its place."""
_FRACTION = regex.compile(r"(?<!\d\s*)\\[dt]?frac\s*(?|\{(-?\d+)\}|(\d))\s*(?|\{(\d+)\}|(\d))")
_LATEX = regex.compile(r"[\\^√π]")
_ALGEBRA = regex.compile(r"[\d)][\s)]*[-+*/,:]\s*[-(\da-z]|[a-z]\s*[-+*/]\s*\d|\d[xyzi]\b")
_WORD = regex.compile(r"\p{L}{2}")


@register("reward", "final_answer")
class FinalAnswer:
    """1 if a text's final answer has the value of the example's target, or of its `column`.

    The final answer is in the last box, or else it is the last number or formula. With `marker`,
    such as "####", it is the first one after the marker's last occurrence, and a text without the
    marker gets 0. A target that is a formula needs the extra `math`.

    Args:
        marker: If it is given, the answer must follow this text.
        column: A kept column that has the right answer. By default the target has it.
    """

    def __init__(self, marker: str | None = None, column: str | None = None) -> None:
        if marker == "":
            raise UserError("it is empty. Remove it, to take the last number.", ".marker")
        self.marker, self.column = marker, column

    def __call__(self, examples: Sequence[Example], texts: Sequence[str]) -> list[float]:
        return [
            float(self._is_right(text, self.check_example(example)))
            for example, text in zip(examples, texts, strict=True)
        ]

    def check_example(self, example: Example) -> Fraction | str:
        """Returns the number or the formula that it expects."""
        if self.column and self.column not in example.extra:
            advice = f"In its data set, give keep: ['{self.column}']."
            raise UserError(f'the example has no column "{self.column}". {advice}')
        cell = example.extra[self.column] if self.column else reference_of(example)
        if isinstance(cell, int | float):
            return Fraction(str(cell))
        has_marker = self.marker is not None and self.marker in str(cell)
        answer = _Answer.of(str(cell), self.marker if has_marker else None)
        number = answer.number(is_target=True)
        if number is not None:
            return number
        if not answer.formula:
            raise UserError(f"its answer {cell!r} has no number. Correct or remove the row.")
        import_extra("math_verify", "math")
        return answer.formula

    def _is_right(self, text: str, expected: Fraction | str) -> bool:
        if self.marker is not None and self.marker not in text:
            return False
        answer = _Answer.of(text, self.marker)
        if isinstance(expected, Fraction):
            return answer.number(is_target=False) == expected
        library = import_extra("math_verify", "math")
        # Its time limit is a signal, which only the main thread may set.
        limit = 5 if threading.current_thread() is threading.main_thread() else None
        right, ours = (
            library.parse(f"${_BOX}{each}}}$", parsing_timeout=limit)
            for each in (expected, answer.formula)
        )
        return bool(library.verify(right, ours, timeout_seconds=limit))


class _Answer(NamedTuple):
    text: str
    """The part that has the answer: a box's content, what follows the marker, or all."""
    formula: str
    which: int
    """Whether the first number counts (0), or the last (-1)."""
    is_boxed: bool

    @classmethod
    def of(cls, text: str, marker: str | None) -> "_Answer":
        if marker is not None:
            rest = text.rpartition(marker)[2]
            is_box = marker.endswith(("{", "boxed"))
            text = _BOX + rest.removeprefix("{") if is_box else rest
        which = -1 if marker is None else 0
        if boxes := _BOXED.findall(text):
            return cls(boxes[which], boxes[which], -1, True)
        found = (each[1].strip(" .,:*") for each in _FORMULA.finditer(text))
        formulas = [each for each in found if regex.search(r"\d|\\[a-zA-Z]|π", each)]
        return cls(text, formulas[which] if formulas else "", which, False)

    def number(self, is_target: bool) -> Fraction | None:
        """None if there is none, or if it is only a part of a formula."""

        def plain(text: str) -> str:
            for pattern, replacement in _LAYOUT.items():
                text = regex.sub(pattern, replacement, text)
            return text if is_target else _FRACTION.sub(r"\1/\2", text)

        value = plain(self.formula).rpartition("=")[2]
        # Within a sentence, "10-3" may be no sum at all.
        stands_alone = self.is_boxed or (is_target and not _WORD.search(self.text))
        is_whole = _NUMBER.fullmatch(value.strip())
        if _LATEX.search(value) or (stands_alone and not is_whole and _ALGEBRA.search(value)):
            return None
        try:
            match = list(_NUMBER.finditer(plain(self.text)))[self.which]
            size = Fraction(match["top"].replace(",", "")) / int(match["bottom"] or 1)
        except (IndexError, ValueError, ZeroDivisionError):  # Python also refuses many digits
            return None
        return -size if match["sign"] else size
