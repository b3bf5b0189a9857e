"""The parsers' layers. States are [tokens, width], and are padded only where tokens meet."""

import math
from collections.abc import Sequence

import torch
from torch import nn
from torch.nn import functional

from fw import UserError
from fw.core import to_tensor

Cache = dict[str, torch.Tensor]

IMPOSSIBLE = -1e9
"""As a score. It is finite, since derivatives through an infinity are not numbers."""


def check_encoder(pretrained: str | None, revision: str | None, width: int, heads: int) -> None:
    if width % (2 * heads):
        raise UserError(f"expected a multiple of twice the {heads} heads.", ".width")
    if revision and not pretrained:
        raise UserError("this is for a pretrained encoder. Name one, or remove it.", ".revision")


class Layout:
    """Where the tokens of some rows lie in a grid that is padded on the right."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.lengths, self.width = lengths, max(lengths)
        slots = [row * self.width + at for row, size in enumerate(lengths) for at in range(size)]
        self._slots = to_tensor(slots, device)
        self.positions = self._slots % self.width
        self.mask = torch.arange(self.width, device=device) < to_tensor(lengths, device)[:, None]

    def pad(self, states: torch.Tensor) -> torch.Tensor:
        grid = states.new_zeros(self.mask.numel(), *states.shape[1:])
        return grid.index_copy_(0, self._slots, states).unflatten(0, self.mask.shape)

    def unpad(self, grid: torch.Tensor) -> torch.Tensor:
        return grid.flatten(0, 1).index_select(0, self._slots)


def add_positions(states: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """Sinusoids, which exist for lengths that training never reaches."""
    half = states.shape[1] // 2
    precise = torch.promote_types(states.dtype, torch.float32)
    exponents = torch.arange(half, device=states.device, dtype=precise) / half
    angles = positions[:, None] * torch.exp(-math.log(10000) * exponents)
    return states + math.sqrt(2) * torch.cat([angles.sin(), angles.cos()], 1)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.output = nn.Linear(width, width), nn.Linear(width, width)
        self.key_value = nn.Linear(width, 2 * width, bias=False)

    def read(self, states: torch.Tensor, layout: Layout) -> torch.Tensor:
        """Keys and values: [rows, 2, heads, length, size]."""
        grid = layout.pad(self.key_value(states))
        return grid.unflatten(2, (2, self.heads, -1)).permute(0, 2, 3, 1, 4)

    def forward(
        self,
        states: torch.Tensor,
        layout: Layout,
        read: torch.Tensor,
        mask: torch.Tensor | None = None,
        causal: bool = False,
    ) -> torch.Tensor:
        query = layout.pad(self.query(states)).unflatten(2, (self.heads, -1)).transpose(1, 2)
        key, value = read.unbind(1)
        mask = None if mask is None else mask[:, None, None]
        mixed = functional.scaled_dot_product_attention(query, key, value, mask, is_causal=causal)
        return self.output(layout.unpad(mixed.transpose(1, 2)).flatten(1))


def feed_forward(width: int, inner: int) -> nn.Module:
    return nn.Sequential(
        nn.LayerNorm(width), nn.Linear(width, inner), nn.GELU(), nn.Linear(inner, width)
    )


class TransformerLayer(nn.Module):
    def __init__(self, width: int, heads: int, inner: int, dropout: float) -> None:
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(width), Attention(width, heads)
        self.feed_forward, self.dropout = feed_forward(width, inner), nn.Dropout(dropout)

    def forward(self, states: torch.Tensor, layout: Layout) -> torch.Tensor:
        normed = self.norm(states)
        read = self.attention.read(normed, layout)
        states = states + self.dropout(self.attention(normed, layout, read, layout.mask))
        return states + self.dropout(self.feed_forward(states))


class LSTMLayer(nn.Module):
    """Bidirectional, with a residual connection."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.norm, self.dropout = nn.LayerNorm(width), nn.Dropout(dropout)
        self.lstm = nn.LSTM(width, width // 2, batch_first=True, bidirectional=True)

    def forward(self, states: torch.Tensor, layout: Layout) -> torch.Tensor:
        # Sorted here, since torch would wait for the device to do it.
        order = sorted(range(len(layout.lengths)), key=lambda row: -layout.lengths[row])
        places = sorted(range(len(order)), key=order.__getitem__)
        lengths = torch.tensor([layout.lengths[row] for row in order], device="cpu")
        grid = layout.pad(self.norm(states).to(self.norm.weight.dtype))
        grid = grid.index_select(0, to_tensor(order, grid.device))
        # Many CPUs lack 16-bit LSTMs, and autocast would run cuDNN's in fp16 even under bf16.
        in_fp32 = torch.autocast("cuda" if grid.is_cuda else "cpu", enabled=False)
        with torch.device("cpu"), in_fp32:  # a packed sequence's bookkeeping is on the host
            packed = nn.utils.rnn.pack_padded_sequence(grid, lengths, batch_first=True)
            grid, _ = nn.utils.rnn.pad_packed_sequence(self.lstm(packed)[0], batch_first=True)
        grid = grid.index_select(0, to_tensor(places, grid.device))
        return states + self.dropout(layout.unpad(grid))


class DecoderLayer(nn.Module):
    def __init__(self, width: int, heads: int, inner: int, dropout: float) -> None:
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(width), Attention(width, heads)
        self.cross_norm, self.cross_attention = nn.LayerNorm(width), Attention(width, heads)
        self.feed_forward, self.dropout = feed_forward(width, inner), nn.Dropout(dropout)

    def forward(
        self,
        states: torch.Tensor,
        layout: Layout,
        memory: tuple[torch.Tensor, Layout],
        mask: torch.Tensor,
        cache: Cache | None = None,
    ) -> torch.Tensor:
        """With a `cache`, `states` has the one next token of each row."""
        kept = {} if cache is None else cache
        normed = self.norm(states)
        own = self.attention.read(normed, layout)
        kept["own"] = own = torch.cat([kept["own"], own], 3) if "own" in kept else own
        if "memory" not in kept:
            kept["memory"] = self.cross_attention.read(*memory)
        states = states + self.dropout(self.attention(normed, layout, own, causal=cache is None))
        crossed = self.cross_attention(self.cross_norm(states), layout, kept["memory"], mask)
        states = states + self.dropout(crossed)
        return states + self.dropout(self.feed_forward(states))
