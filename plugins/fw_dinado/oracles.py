"""Oracles for patterns, lengths and classifiers, and their combinations."""

import math
import re
from collections.abc import Sequence
from typing import ClassVar, Literal

import attrs
import torch

from fw import UserError, register
from fw.config import Fraction, HubName, Natural, suggest
from fw.evaluation import split_words
from fw.models import PretrainedClassifier
from fw_dinado.judging import Oracle, ask


@register("oracle", "regex")
class Regex:
    """Accepts a text in which `pattern` is found, or which it matches as a `whole`.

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

    def __call__(self, prompt: str, text: str) -> bool:
        return self._match(text) is not None


@register("oracle", "length")
@attrs.frozen(kw_only=True)
class Length:
    """Accepts a text of `min` to `max` words, or characters."""

    min: Natural = 0
    """The shortest length that is accepted."""
    max: Natural | None = None
    """The longest length that is accepted."""
    unit: Literal["words", "characters"] = "words"
    """What is counted."""

    def __attrs_post_init__(self) -> None:
        if (self.max is None and not self.min) or (self.max is not None and self.max < self.min):
            raise UserError("give min, max, or both, with max at least min.")

    def __call__(self, prompt: str, text: str) -> bool:
        length = len(split_words(text) if self.unit == "words" else text)
        return self.min <= length <= (math.inf if self.max is None else self.max)


class _Batched:
    def many(
        self, prompts: Sequence[str], texts: Sequence[str], device: torch.device
    ) -> list[bool]:
        raise NotImplementedError

    def __call__(self, prompt: str, text: str) -> bool:
        return self.many([prompt], [text], torch.device("cpu"))[0]


@register("oracle", "classifier")
class Classifier(_Batched):
    """Accepts a text to which a Hugging Face classifier gives `label` more than `threshold`.

    Args:
        pretrained: The hub name or the folder of a text classifier.
        label: The class that a text must have.
        threshold: That class's probability must be above this.
        revision: The branch, tag or commit of the classifier.
    """

    def __init__(
        self,
        pretrained: HubName,
        label: str,
        threshold: Fraction = 0.5,
        revision: str | None = None,
    ) -> None:
        with torch.device("cpu"):
            self._classifier = PretrainedClassifier(pretrained, revision)
        if label not in (labels := self._classifier.labels):
            raise UserError(f'there is no label "{label}". {suggest(label, labels)}', ".label")
        self._column, self._threshold = labels.index(label), threshold

    def many(
        self, prompts: Sequence[str], texts: Sequence[str], device: torch.device
    ) -> list[bool]:
        probabilities = self._classifier.to(device)(texts)
        return list((probabilities[:, self._column] > self._threshold).tolist())


@attrs.frozen
class _Combination(_Batched):
    oracles: Sequence[Oracle]
    decisive: ClassVar[bool]
    """The answer that settles it, so that later oracles need not be asked."""

    def __attrs_post_init__(self) -> None:
        if not self.oracles:
            raise UserError("give at least one.", ".oracles")

    def many(
        self, prompts: Sequence[str], texts: Sequence[str], device: torch.device
    ) -> list[bool]:
        verdicts = [not self.decisive] * len(texts)
        for oracle in self.oracles:
            if rows := [row for row, verdict in enumerate(verdicts) if verdict != self.decisive]:
                answers = ask(oracle, [prompts[r] for r in rows], [texts[r] for r in rows], device)
                for row, answer in zip(rows, answers, strict=True):
                    verdicts[row] = answer
        return verdicts


@register("oracle", "all_of")
class AllOf(_Combination):
    """Accepts what all of `oracles` accept. They are asked in order, so put slow ones last.

    Args:
        oracles: They are asked in this order.
    """

    decisive = False


@register("oracle", "any_of")
class AnyOf(_Combination):
    """Accepts what any of `oracles` accepts. They are asked in order, so put slow ones last.

    Args:
        oracles: They are asked in this order.
    """

    decisive = True


@register("oracle", "not")
@attrs.frozen
class Not(_Batched):
    """Accepts what `oracle` rejects."""

    oracle: Oracle
    """The oracle that a text must fail."""

    def many(
        self, prompts: Sequence[str], texts: Sequence[str], device: torch.device
    ) -> list[bool]:
        return [not verdict for verdict in ask(self.oracle, prompts, texts, device)]
