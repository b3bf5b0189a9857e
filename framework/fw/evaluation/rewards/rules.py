"""Rewards that need no model, and weighted sums."""

import re
from collections.abc import Sequence
from fractions import Fraction
from typing import Literal

import attrs
import torch

from fw.config import Natural, UserError, register, with_defaults
from fw.core import Example, Metric, Reward
from fw.evaluation.metrics.bleu import SelfBleu
from fw.evaluation.metrics.cider import Cider
from fw.evaluation.rewards.calling import values_of

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
# A hyphen straight after a word or a number is no sign, as in "5-3".
_NUMBER = re.compile(
    rf"(?P<sign>(?<![\w)])[-\u2212])?[$€£]?(?P<top>{_DIGITS})(?:/(?P<bottom>\d+))?"
)


@register("reward", "metric")
@attrs.frozen
class MetricReward:
    """A metric of each text against its example's target, on the metric's own scale."""

    metric: Metric
    """It compares each text with its example's target."""

    def __attrs_post_init__(self) -> None:
        if isinstance(self.metric, Cider | SelfBleu):
            problem = "it is defined over a whole corpus, and a reward scores one text."
            raise UserError(f"{problem} Use bleu or rouge.", ".metric")

    def __call__(self, examples: Sequence[Example], texts: Sequence[str]) -> list[float]:
        return [
            self.metric([text.strip()], [[self.check_example(example)]])
            for example, text in zip(examples, texts, strict=True)
        ]

    def check_example(self, example: Example) -> str:
        """Returns its reference."""
        is_needed = with_defaults(Metric, self.metric).needs_references
        return _reference(example) if is_needed else ""


@register("reward", "regex")
class Regex:
    """1 for a text in which `pattern` is found, or which it matches as a `whole`, and else 0.

    Args:
        pattern: A regular expression, as Python's `re` reads it.
        whole: Whether it must match the whole text, and not only a part.
        ignore_case: Whether capitals and small letters count as the same.
    """

    def __init__(self, pattern: str, whole: bool = False, ignore_case: bool = False) -> None:
        try:
            compiled = re.compile(pattern, re.IGNORECASE if ignore_case else 0)
        except re.error as error:
            raise UserError(f"this is no regular expression: {error}.", ".pattern") from error
        self._match = compiled.fullmatch if whole else compiled.search

    def __call__(self, examples: Sequence[Example], texts: Sequence[str]) -> list[float]:
        return [float(self._match(text.strip()) is not None) for text in texts]


@register("reward", "length")
@attrs.frozen(kw_only=True)
class Length:
    """A text's length or, with `target`, minus its distance from that length."""

    target: Natural | None = None
    """If it is given, the reward is minus the distance from this length."""
    unit: Literal["words", "characters"] = "words"
    """What is counted."""

    def __call__(self, examples: Sequence[Example], texts: Sequence[str]) -> list[float]:
        lengths = [len(text.split() if self.unit == "words" else text.strip()) for text in texts]
        return [float(n if self.target is None else -abs(n - self.target)) for n in lengths]


@register("reward", "final_answer")
class FinalAnswer:
    """1 if a text's final number equals that of the example's target, or of its `column`.

    The final number is the last one. With `marker`, such as "####", a text's is the first one
    after the marker's last occurrence, and a text without the marker gets 0.

    Args:
        marker: If it is given, the number must follow this text.
        column: A kept column that has the right answer. By default the target has it.
    """

    def __init__(self, marker: str | None = None, column: str | None = None) -> None:
        if marker == "":
            raise UserError("it is empty. Remove it, to take the last number.", ".marker")
        self.marker, self.column = marker, column

    def __call__(self, examples: Sequence[Example], texts: Sequence[str]) -> list[float]:
        return [
            float(self.check_example(example) == _final_number(text, self.marker))
            for example, text in zip(examples, texts, strict=True)
        ]

    def check_example(self, example: Example) -> Fraction:
        """Returns the number that it expects."""
        if self.column and self.column not in example.extra:
            advice = f"In its data set, give keep: ['{self.column}']."
            raise UserError(f'the example has no column "{self.column}". {advice}')
        answer = example.extra[self.column] if self.column else _reference(example)
        if isinstance(answer, int | float):
            return Fraction(str(answer))
        has_marker = self.marker is not None and self.marker in str(answer)
        number = _final_number(str(answer), self.marker if has_marker else None)
        if number is None:
            raise UserError(f"its answer {answer!r} has no number. Correct or remove the row.")
        return number


@register("reward", "sum")
@attrs.frozen
class Sum:
    """The sum of `rewards`, each times its weight. The default weights are 1."""

    rewards: Sequence[Reward]
    """The rewards to add up."""
    weights: Sequence[float] | None = None
    """A factor for each of them. By default all are 1."""

    def __attrs_post_init__(self) -> None:
        if not self.rewards:
            raise UserError("give at least one.", ".rewards")
        if self.weights is not None and len(self.weights) != len(self.rewards):
            raise UserError(f"give one for each of the {len(self.rewards)} rewards.", ".weights")

    def check_example(self, example: Example) -> None:
        for reward in self.rewards:
            with_defaults(Reward, reward).check_example(example)

    def to(self, device: torch.device) -> None:
        for reward in self.rewards:
            with_defaults(Reward, reward).to(device)

    def __call__(self, examples: Sequence[Example], texts: Sequence[str]) -> list[float]:
        weights = self.weights or [1.0] * len(self.rewards)
        by_reward = [values_of(reward, examples, texts) for reward in self.rewards]
        return [
            sum(weight * value for weight, value in zip(weights, values, strict=True))
            for values in zip(*by_reward, strict=True)
        ]


def _reference(example: Example) -> str:
    if not example.target_text.strip():
        raise UserError("the example has no target to compare with. Give its data set one.")
    return example.target_text.strip()


def _final_number(text: str, marker: str | None) -> Fraction | None:
    if marker is None:
        found = list(_NUMBER.finditer(text))[-1:]
    else:
        _, has_marker, rest = text.rpartition(marker)
        found = list(_NUMBER.finditer(rest))[:1] if has_marker else []
    try:
        [match] = found
        value = Fraction(match["top"].replace(",", "")) / int(match["bottom"] or 1)
    except (ValueError, ZeroDivisionError):  # there is none, or Python refuses its many digits
        return None
    return -value if match["sign"] else value
