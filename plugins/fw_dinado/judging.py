"""The kind `oracle`, and asking one about many texts."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch

from fw import UserError, declare_kind
from fw.config import optional, with_defaults
from fw.data import micro_batches

_BATCH_SIZE = 64


class Oracle(Protocol):
    """Says yes or no to an output."""

    def __call__(self, prompt: str, text: str) -> bool:
        """Whether to accept a finished output, which has no white space at either end."""

    @optional
    def many(
        self, prompts: Sequence[str], texts: Sequence[str], device: torch.device
    ) -> Sequence[bool]:
        """For an oracle that is faster in batches."""
        return [self(prompt, text) for prompt, text in zip(prompts, texts, strict=True)]


declare_kind("oracle", Oracle)


class Sample(NamedTuple):
    prompt: str
    text: str
    origin: str


def ask(
    oracle: Oracle, prompts: Sequence[str], texts: Sequence[str], device: torch.device
) -> list[bool]:
    verdicts = list(with_defaults(Oracle, oracle).many(prompts, texts, device))
    if len(verdicts) != len(texts):
        raise TypeError(f"it gave {len(verdicts)} answers for {len(texts)} texts")
    for verdict in verdicts:
        # A score, or the None of a forgotten return, must not pass for an answer.
        if not isinstance(verdict, bool | np.bool_):
            raise TypeError(f"it must answer True or False, not {verdict!r}")
    return list(map(bool, verdicts))


def in_batches(samples: Sequence[Sample]) -> list[Sequence[Sample]]:
    return micro_batches(samples, _BATCH_SIZE)


def judge(oracle: Oracle, samples: Sequence[Sample], device: torch.device) -> list[bool]:
    """If the oracle raises, the error names the sample."""
    prompts, texts = [each.prompt for each in samples], [each.text.strip() for each in samples]
    try:
        return ask(oracle, prompts, texts, device)
    except Exception as error:
        where = f"the {len(samples)} samples from {samples[0].origin} on"
        if len(samples) == 1:
            where = f"{samples[0].origin} (prompt {prompts[0]!r}, text {texts[0]!r})"
        else:
            for sample in samples:
                judge(oracle, [sample], device)
        raise UserError(
            f"it failed on {where}. {type(error).__name__}: {error}\n"
            "The samples are kept. Fix the oracle, and run the same command; --debug shows where.",
            ".oracle",
        ) from error
