"""Gathering from all ranks' shards when only some of them need the result.

Under FSDP2 a forward pass needs every rank, but ranks do not make the same passes: one may have
more prompts, or longer outputs. So each says what it needs next, and they do those jobs one at a
time. A rank that waits for the others, for whatever reason, helps with their jobs meanwhile.
"""

import sys
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from fw.config import UserError
from fw.core.runtime.ranks import Ranks

_WITH_GRADIENTS, _NOTHING = 2**40, sys.maxsize

_active: list["Turns"] = []


class Turns:
    def __init__(
        self, ranks: Ranks, jobs: Mapping[Hashable, Callable[[], object]], tensors: Any = ()
    ) -> None:
        """`jobs` say how to help with each, and `tensors` hold the shards that `whole` may be
        asked for. Both must be in the same order on every rank."""
        every = dict(jobs)
        every.update((id(each), each.full_tensor) for each in _shards_in(tensors))
        self._ranks, self._jobs = ranks, list(every.values())
        self._numbers = {key: number for number, key in enumerate(every)}

    @contextmanager
    def taking(self) -> Iterator[None]:
        _active.append(self)
        try:
            with self._ranks.before_waiting(self._help):
                yield
            self._help()
        finally:
            _active.pop()

    def wait_for(self, job: Hashable, with_gradients: bool = False) -> None:
        """Returns once the other ranks will join in this job, which the caller must then do."""
        self._wait(self._numbers[job] + (_WITH_GRADIENTS if with_gradients else 0))

    def _help(self) -> None:
        self._wait(_NOTHING)

    def _wait(self, wanted: int) -> None:
        # The lowest goes first, so a rank that is behind in the network catches up.
        while True:
            first, last = self._ranks.extremes(wanted)
            if first >= _WITH_GRADIENTS and first != last:
                raise UserError(
                    "under FSDP2, all ranks must make the same passes with gradients, through the "
                    "same blocks. Make the others under torch.no_grad(), or use parallel: 'ddp'."
                )
            if first == wanted:
                return
            self._jobs[first]()


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor itself or, for a shard, all ranks' parts of it."""
    if not isinstance(tensor, DTensor):
        return tensor
    if _active:
        _active[-1].wait_for(id(tensor))
    with torch.no_grad():
        return tensor.full_tensor()


@contextmanager
def gathering(ranks: Ranks, tensors: Any) -> Iterator[None]:
    """Inside, any rank may ask for the `whole` of these tensors, which may be in containers."""
    if ranks.size == 1:
        yield
        return
    with Turns(ranks, {}, tensors).taking():
        yield


def _shards_in(value: Any) -> Iterator[DTensor]:
    if isinstance(value, DTensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _shards_in(each)
