"""Choosing how to step a network: the fastest way that gives the logits of its full pass."""

import logging
from collections.abc import Callable, Sequence
from enum import Enum
from functools import partial
from typing import Any

import torch

from fw.config import UserError
from fw.core import Batch, Continuation, Example, to_tensor
from fw.models.decoding.continuations import CausalContinuation

log = logging.getLogger(__name__)

Prompts = Sequence[Sequence[int]]
Begin = Callable[[Prompts], Continuation]

_PROMPTS = ((11, 5, 23, 42, 7), (19, 3))
_ALIKE_PROMPTS = ((11, 5, 23, 42, 7), (11, 5, 3))
_ROWS, _FIRST, _SECOND = (1, 0, 1), (8, 31, 12), (4, 9, 6)


class Way(Enum):
    PADDED = "in padded batches"
    BY_LENGTH = (
        "only prompts of one length together, since padding or given positions change its results"
    )
    UNCACHED = "without a cache, since it has none that gives the results of a full pass"


class ByLength:
    """Steps the prompts of each length as a batch of their own, without padding."""

    def __init__(self, begin: Begin, prompts: Prompts) -> None:
        groups: dict[int, list[int]] = {}
        for row, prompt in enumerate(prompts):
            groups.setdefault(len(prompt), []).append(row)
        self._parts = [(begin([prompts[row] for row in rows]), rows) for rows in groups.values()]

    @property
    def logits(self) -> torch.Tensor:
        logits = torch.cat([part.logits for part, _ in self._parts])
        order = to_tensor([row for _, rows in self._parts for row in rows], logits.device)
        return logits[order.argsort()]

    def advance(self, tokens: torch.Tensor, rows: torch.Tensor | None = None) -> None:
        sources = range(len(tokens)) if rows is None else rows.tolist()
        parts = []
        for part, old_rows in self._parts:
            places = {row: place for place, row in enumerate(old_rows)}
            if new_rows := [row for row, source in enumerate(sources) if source in places]:
                own = to_tensor([places[sources[row]] for row in new_rows], tokens.device)
                part.advance(tokens[to_tensor(new_rows, tokens.device)], own)
                parts.append((part, new_rows))
        self._parts = parts


class PaddedUpTo:
    """For a network that treats all rows differently once the longest has over `limit` tokens."""

    def __init__(self, network: Any, prompts: Prompts, limit: int) -> None:
        self._network, self._limit = network, limit
        is_short = max(map(len, prompts)) <= limit
        self._inner = self._begin(prompts) if is_short else ByLength(self._begin, prompts)

    @property
    def logits(self) -> torch.Tensor:
        return self._inner.logits

    def advance(self, tokens: torch.Tensor, rows: torch.Tensor | None = None) -> None:
        if isinstance(self._inner, CausalContinuation) and self._inner.width >= self._limit:
            self._inner = ByLength(self._begin, self._inner.sequences())
        self._inner.advance(tokens, rows)

    def _begin(self, prompts: Prompts) -> Continuation:
        return CausalContinuation(self._network, prompts)


def position_limit(config: Any) -> int | None:
    """The length at which it changes how it treats positions, as Phi-3 does."""
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    for each in (rope, *rope.values()):  # some have one for each type of layer
        if isinstance(each, dict) and each.get("rope_type") == "longrope":
            return int(each["original_max_position_embeddings"])
    return text.floor_scale - 1 if getattr(text, "attn_temperature_tuning", False) else None


@torch.no_grad()
def choose_way(
    network: Any,
    forward: Callable[[Batch], torch.Tensor],
    begin: Callable[[Way, Prompts], Continuation],
    may_refuse: bool,
) -> Way:
    name, expected = network.config.model_type, _full_pass(forward, _PROMPTS, network.device)
    # The first and the last example differ only in their targets.
    if may_refuse and not expected[0, 0].allclose(expected[-1, 0], 0, _tolerance(expected)):
        raise UserError(
            f"{name}'s prediction of a token depends on the tokens after it, so it would see the "
            "answer that it is trained on. Use another model."
        )
    for way in (Way.PADDED, Way.BY_LENGTH):
        if _steps_give(expected, partial(begin, way, _PROMPTS)):
            return way
    return Way.UNCACHED


@torch.no_grad()
def can_decode_fast(network: Any, forward: Callable[[Batch], torch.Tensor]) -> bool:
    """Whether its cache can be filled from the prompts' prefix tree, and can have spare room."""
    expected = _full_pass(forward, _ALIKE_PROMPTS, network.device)
    return _steps_give(expected, partial(CausalContinuation, network, _ALIKE_PROMPTS, fast=True))


def _full_pass(
    forward: Callable[[Batch], torch.Tensor], prompts: Prompts, device: torch.device
) -> torch.Tensor:
    steps = zip(_ROWS, _FIRST, _SECOND, strict=True)
    examples = [Example(prompts[row], (first, second, 10)) for row, first, second in steps]
    return forward(Batch(examples, device)).unflatten(0, (len(examples), -1))


def _steps_give(expected: torch.Tensor, begin: Callable[[], Continuation]) -> bool:
    try:
        rows, continuation = to_tensor(_ROWS, expected.device), begin()
        logits = [continuation.logits[rows]]
        for tokens, sources in ((_FIRST, rows), (_SECOND, None)):
            continuation.advance(to_tensor(tokens, expected.device), sources)
            logits.append(continuation.logits)
        return torch.stack(logits, 1).allclose(expected, 0, _tolerance(expected))
    except Exception:  # each family's cache fails in its own way
        log.debug("A way of decoding failed its trial.", exc_info=True)
        return False


def _tolerance(expected: torch.Tensor) -> float:
    return 1e-4 * float(expected.abs().max())
