"""One layer of Transformer-XL (Dai et al., 2019), with attention by relative position."""

import math
from collections.abc import Callable

import torch
from torch import nn

Attend = Callable[["Layer", torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
"""From a layer's queries, keys and values for the new tokens to their attention's result."""


class Layer(nn.Module):
    def __init__(
        self, width: int, heads: int, feed_forward: int, dropout: float, pre_norm: bool
    ) -> None:
        super().__init__()
        self.heads, self.pre_norm = heads, pre_norm
        self.scale = 1 / math.sqrt(width // heads)
        self.query = nn.Linear(width, width, bias=False)
        self.key_value = nn.Linear(width, 2 * width, bias=False)
        self.position = nn.Linear(width, width, bias=False)
        self.output = nn.Linear(width, width, bias=False)
        self.attention_norm = nn.LayerNorm(width)
        self.feed_forward = nn.Sequential(
            nn.Linear(width, feed_forward),
            nn.ReLU(),
            nn.Dropout(dropout),
            nn.Linear(feed_forward, width),
        )
        self.feed_forward_norm = nn.LayerNorm(width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, states: torch.Tensor, attend: Attend) -> torch.Tensor:
        """[rows, length, width] in and out."""
        normed = self.attention_norm(states) if self.pre_norm else states
        keys, values = map(self.by_head, self.key_value(normed).chunk(2, -1))
        attended = attend(self, self.by_head(self.query(normed)), keys, values)
        states = states + self.dropout(self.output(attended.transpose(1, 2).flatten(2)))
        if self.pre_norm:
            return states + self.dropout(self.feed_forward(self.feed_forward_norm(states)))
        states = self.attention_norm(states)
        return self.feed_forward_norm(states + self.dropout(self.feed_forward(states)))

    def remembered(self, memory: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The keys and values of earlier inputs."""
        normed = self.attention_norm(memory) if self.pre_norm else memory
        keys, values = self.key_value(normed).chunk(2, -1)
        return self.by_head(keys), self.by_head(values)

    def memory_parameters(self) -> list[torch.Tensor]:
        """Those that `remembered` uses."""
        return [self.key_value.weight, *(self.attention_norm.parameters() if self.pre_norm else ())]

    def by_head(self, states: torch.Tensor) -> torch.Tensor:
        """[..., length, width] to [..., heads, length, size]."""
        return states.unflatten(-1, (self.heads, -1)).transpose(-2, -3)


def by_distance(queries: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """Each query's product with the position code of its distance to each key.

    The queries, [rows, heads, T, size], are the last T of K tokens, and `positions`,
    [heads, K, size], run from distance K - 1 down to 0. Entries for later keys mean nothing.
    """
    scores = torch.einsum("bhts,hks->bhtk", queries, positions)
    length, keys = scores.shape[-2:]
    if length == 1:
        return scores
    # Query t needs its row moved T - 1 - t to the left: rows of K + 1, read as rows of K.
    flat = nn.functional.pad(scores, (1, 0)).flatten(-2)
    return flat[..., length:].unflatten(-1, (length, keys))


def sinusoids(count: int, width: int, cap: int | None, like: torch.Tensor) -> torch.Tensor:
    """For the distances `count` - 1 down to 0: [count, width]."""
    dtype = torch.promote_types(like.dtype, torch.float32)
    distances = torch.arange(count - 1, -1, -1, device=like.device, dtype=dtype)
    rates = 10000 ** -(torch.arange(0, width, 2, device=like.device, dtype=dtype) / width)
    angles = distances.clamp(max=math.inf if cap is None else cap)[:, None] * rates
    return torch.cat([angles.sin(), angles.cos()], 1)
