"""Generating a performance, to a number of tokens or of seconds."""

import math
from collections.abc import Sequence
from itertools import accumulate, takewhile

import attrs
import torch

from fw import Model
from fw.core import Continuation, Decoder, Tokens
from fw_music.events import PAD, REST, SHIFT, START, STEPS_A_SECOND, steps_of


def first_seconds(tokens: Sequence[int], seconds: float) -> list[int]:
    """The last shift is shortened to fit."""
    limit = round(seconds * STEPS_A_SECOND)
    times = list(takewhile(lambda time: time <= limit, accumulate(map(steps_of, tokens))))
    rest = limit - max(times, default=0) if len(times) < len(tokens) else 0
    kept = list(tokens[: len(times)])
    if rest > 0:
        kept.append(SHIFT + rest)
    return kept


@torch.no_grad()
def compose(
    model: Model,
    decoder: Decoder,
    prefix: Sequence[int],
    seed: int,
    seconds: float | None = None,
    longest_rest: int | None = None,
) -> list[int]:
    """The tokens that follow `prefix`: `seconds` of them, unless the decoder's limit comes first.

    `longest_rest` is how many shifts of a whole second may stand in a row.
    """
    limited = _Limited(model, (seconds or math.inf) * STEPS_A_SECOND, longest_rest or math.inf)
    tokens = list(decoder(limited, [(START, *prefix)], [seed])[0][0])
    tokens = tokens[:-1] if tokens[-1] == PAD else tokens
    return first_seconds(tokens, seconds) if seconds else tokens


class _Limited(Model):
    def __init__(self, model: Model, steps: float, rests: float) -> None:
        super().__init__()
        self.model, self.text, self.limits = model, model.text, (steps, rests)

    def begin(self, prompts: Sequence[Tokens]) -> Continuation:
        rests = [len(list(takewhile(REST.__eq__, reversed(prompt)))) for prompt in prompts]
        return _LimitedSteps(self.model.begin(prompts), *self.limits, [(0, n) for n in rests])


@attrs.define
class _LimitedSteps:
    inner: Continuation
    max_steps: float
    max_rests: float
    counts: list[tuple[int, int]]
    """For each row, the steps of time so far, and the rests that it ends with."""

    @property
    def logits(self) -> torch.Tensor:
        logits = self.inner.logits.clone()
        for row, (steps, rests) in enumerate(self.counts):
            if steps >= self.max_steps:
                logits[row], logits[row, PAD] = -torch.inf, 0
            elif rests >= self.max_rests:
                logits[row, REST] = -torch.inf
        return logits

    def advance(self, tokens: torch.Tensor, rows: torch.Tensor | None = None) -> None:
        counts = self.counts if rows is None else [self.counts[row] for row in rows.tolist()]
        self.counts = [
            (steps + steps_of(token), rests + 1 if token == REST else 0)
            for (steps, rests), token in zip(counts, tokens.tolist(), strict=True)
        ]
        self.inner.advance(tokens, rows)
