"""Running Transformer-XL one token at a time, from ids or from one-hot rows."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import nn

from fw.core import to_tensor
from fw_music.cache import Cache
from fw_music.events import PAD, VOCABULARY, note_status
from fw_music.layers import Layer, by_distance


class Network(Protocol):
    """The parts of Transformer-XL that a step runs."""

    embedding: nn.Embedding
    status: nn.Linear | None
    layers: nn.ModuleList
    content_query: nn.Parameter
    position_query: nn.Parameter

    def embed(self, rows: torch.Tensor, status: torch.Tensor | None) -> torch.Tensor: ...

    def positions(self, count: int) -> torch.Tensor: ...

    def predict(self, states: torch.Tensor) -> torch.Tensor: ...


class Steps:
    """A token sees itself and the last `keep` before it."""

    vocabulary = VOCABULARY

    def __init__(
        self,
        model: Network,
        memory: torch.Tensor,
        lengths: Sequence[int],
        status: torch.Tensor,
        keep: int,
    ) -> None:
        self.model, self.status, self.keep = model, status, keep
        layers: Any = model.layers
        self.caches = [Cache(layer, own, keep) for layer, own in zip(layers, memory, strict=True)]
        self._read = max(lengths)
        ragged = min(lengths) < self._read
        self._padding = self._read - to_tensor(lengths, memory.device) if ragged else None
        self._codes: list[torch.Tensor] = []

    def __call__(self, tokens: torch.Tensor, /) -> torch.Tensor:
        """Takes ids, [rows], or one-hot rows, [rows, vocabulary]."""
        model, soft = self.model, tokens.dim() == 2
        if model.status:
            ids = tokens.argmax(-1) if soft else tokens
            self.status = note_status(ids[:, None], self.status)[:, 0]
        rows = tokens @ model.embedding.weight if soft else model.embedding(tokens)
        states, seen = model.embed(rows, self.status)[:, None], min(self._read, self.keep)
        if not self._codes or self._codes[0].shape[1] <= seen:
            positions = model.positions(min(self.keep, 2 * seen + 128) + 1)
            self._codes = [
                cache.layer.by_head(cache.layer.position(positions)).contiguous()
                for cache in self.caches
            ]
        for cache, codes in zip(self.caches, self._codes, strict=True):
            states = cache.layer(states, partial(self._attend, cache, codes, states))
        self._read += 1
        return model.predict(states[:, 0])

    def detach(self) -> None:
        self._codes = []
        for cache in self.caches:
            cache.detach()

    def reorder(self, rows: torch.Tensor) -> None:
        self.status = self.status[rows]
        self._padding = None if self._padding is None else self._padding[rows]
        for cache in self.caches:
            cache.reorder(rows)

    def _attend(
        self,
        cache: Cache,
        codes: torch.Tensor,
        inputs: torch.Tensor,
        layer: Layer,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
    ) -> torch.Tensor:
        content = (query + self.model.content_query) * layer.scale
        scores = torch.cat([cache.scores(content), (content * key).sum(-1, keepdim=True)], -1)
        count = scores.shape[-1]
        position = (query + self.model.position_query) * layer.scale
        scores = scores + by_distance(position, codes)[..., -count:]
        if self._padding is not None:
            places = torch.arange(self._read + 1 - count, self._read + 1, device=scores.device)
            scores = scores.masked_fill(places < self._padding[:, None, None, None], -torch.inf)
        past, own = layer.dropout(scores.softmax(-1)).split([count - 1, 1], -1)
        attended = cache.mixed(past) + own * value
        cache.append(inputs, key, value)
        return attended


class TokenSteps:
    """For decoders. They never get the start or the padding token."""

    def __init__(self, steps: Steps, last: torch.Tensor) -> None:
        self._steps = steps
        self.advance(last)

    def advance(self, tokens: torch.Tensor, rows: torch.Tensor | None = None) -> None:
        if rows is not None:
            self._steps.reorder(rows)
        self.logits = self._steps(tokens)
        self.logits[:, : PAD + 1] = -torch.inf
