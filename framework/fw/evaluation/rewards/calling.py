"""Calling a reward, so that a failure names its sample."""

import math
import reprlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from fw.base.errors import located, summarize
from fw.config import Lazy, UserError, with_defaults
from fw.core import Decoder, Example, Model, Reward
from fw.evaluation.batch_decoding import new_token_limit

_brief = reprlib.Repr()
_brief.maxstring = 200


class CheckedReward:
    """A reward on its device. Any failure becomes a `UserError` that names the sample."""

    def __init__(
        self, reward: Lazy[Reward], device: torch.device, cut_off_reward: float | None = None
    ) -> None:
        self._cut_off_reward = cut_off_reward
        self._place, self._reward = reward.place, reward.build()
        with_defaults(Reward, self._reward).to(device)

    def __call__(
        self, examples: Sequence[Example], texts: Sequence[str], finished: Sequence[bool] = ()
    ) -> list[float]:
        """A text that has not `finished` gets the `cut_off_reward`, if there is one."""
        with located(self._place), torch.no_grad():
            values = self._ask(examples, texts)
            if self._cut_off_reward is not None:
                pairs = zip(values, finished, strict=True)
                values = [value if has_end else self._cut_off_reward for value, has_end in pairs]
            return [_finite(*each) for each in zip(values, examples, texts, strict=True)]

    def check(self, examples: Iterable[Example]) -> None:
        """Now, since a run cannot go on once its data has been corrected."""
        self._check_each(examples, with_defaults(Reward, self._reward).check_example)

    def check_room(self, examples: Iterable[Example], model: Model, decoder: Lazy[Decoder]) -> None:
        """Refuses now if the reward could not read the longest answer that `decoder` may write."""
        check_room = with_defaults(Reward, self._reward).check_room
        limit = new_token_limit(decoder) or 1

        def check(example: Example) -> None:
            for turn in model.text.turns(example):
                check_room(turn, min(limit, model.text.room_after(turn.prompt)))

        self._check_each(examples, check)

    def _check_each(self, examples: Iterable[Example], check: Callable[[Example], None]) -> None:
        for example in examples:
            try:
                check(example)
            except UserError as error:
                problem = f"it cannot judge answers to {example.where}: {error.message}"
                raise UserError(problem, self._place) from error

    def _ask(self, examples: Sequence[Example], texts: Sequence[str]) -> list[Any]:
        try:
            return values_of(self._reward, examples, texts)
        except Exception as error:
            where = _describe(examples[0], texts[0])
            if len(texts) > 1:
                for example, text in zip(examples, texts, strict=True):
                    self._ask([example], [text])
                where = f"{len(texts)} samples together, and on none alone. The first was {where}"
            why = error.message if isinstance(error, UserError) else summarize(error)
            raise UserError(f"it failed on {where}: {why}\n--debug shows where.") from error


def values_of(reward: Reward, examples: Sequence[Example], texts: Sequence[str]) -> list[Any]:
    values: Any = reward(list(examples), list(texts))
    try:
        listed = list(values)
    except TypeError:
        raise UserError(
            f"it must return a list with a number for each text, not {values!r}."
        ) from None
    if len(listed) != len(texts):
        raise UserError(f"it gave {len(listed)} values for {len(texts)} texts. Give one for each.")
    return listed


def _finite(value: Any, example: Example, text: str) -> float:
    try:
        if math.isfinite(value):
            return float(value)
    except (TypeError, ValueError):
        pass
    raise UserError(f"it gave {value!r} for {_describe(example, text)}. Return a finite number.")


def _describe(example: Example, text: str) -> str:
    prompt = _brief.repr(example.prompt_text)
    return f"the sample {_brief.repr(text)} for {example.where} (prompt {prompt})"
