"""A cache of keys and values with spare room, so that a step writes only its own token."""

from typing import Any

import torch
from transformers.cache_utils import DynamicLayer

_SPARE_TOKENS = 32


class _Room:
    """A tensor of [rows, heads, tokens, size], of which the first tokens are in use."""

    def __init__(self, used: torch.Tensor, wanted: int, rows: torch.Tensor | None = None) -> None:
        count = len(used if rows is None else rows)
        self.whole = used.new_empty(count, used.shape[1], wanted + _SPARE_TOKENS, used.shape[3])
        self.used = self.whole[:, :, : used.shape[2]]
        if rows is None:
            self.used.copy_(used)
        else:
            torch.index_select(used, 0, rows, out=self.used)

    def can_extend(self, used: torch.Tensor, wanted: int) -> bool:
        return used is self.used and wanted <= self.whole.shape[2]

    def extend(self, new: torch.Tensor) -> torch.Tensor:
        start = self.used.shape[2]
        self.used = self.whole[:, :, : start + new.shape[2]]
        self.used[:, :, start:].copy_(new)
        return self.used


class GrowingLayer(DynamicLayer):
    """Its `keys` and `values` are views. If something replaces them, they get new room."""

    keys: Any
    values: Any
    _rooms: tuple[_Room, _Room] | None = None

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if torch.is_grad_enabled():  # autograd keeps the old keys, which must not change
            return super().update(key_states, value_states, *args, **kwargs)
        wanted = self.keys.shape[2] + key_states.shape[2]
        if not (self._rooms and self._rooms[0].can_extend(self.keys, wanted)):
            self._rooms = _Room(self.keys, wanted), _Room(self.values, wanted)
        self.keys = self._rooms[0].extend(key_states)
        self.values = self._rooms[1].extend(value_states)
        return self.keys, self.values

    def reorder_cache(self, beam_idx: Any) -> None:
        if torch.is_grad_enabled():
            return super().reorder_cache(beam_idx)
        wanted = self.keys.shape[2]
        self._rooms = _Room(self.keys, wanted, beam_idx), _Room(self.values, wanted, beam_idx)
        self.keys, self.values = (room.used for room in self._rooms)


def give_room(cache: Any) -> None:
    """To each layer of plain attention that has read its prompt."""
    for layer in cache.layers:
        if type(layer) is DynamicLayer and layer.get_seq_length():
            layer.__class__ = GrowingLayer
