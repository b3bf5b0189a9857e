"""Relation-aware self-attention (Shaw et al., 2018), without a vector for each pair of nodes."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from fw.core import to_tensor
from fw_parsing.layers import IMPOSSIBLE, Layout, feed_forward
from fw_parsing.sql.relations import TYPES

_SIZE_RATIO = 1.3
"""Attention is quadratic, so a row is padded to at most this many times its nodes."""
_PAIRS_AT_ONCE = 2**21


class Group:
    """Consecutive rows that attend in one padded grid."""

    def __init__(self, relations: Sequence[np.ndarray], device: torch.device) -> None:
        self.layout = layout = Layout(list(map(len, relations)), device)
        grid = np.zeros((len(relations), layout.width, layout.width), np.int8)
        for row, own in enumerate(relations):
            grid[row, : len(own), : len(own)] = own
        self.relations = to_tensor(grid, device, torch.int8)


def in_groups(relations: Sequence[np.ndarray], device: torch.device) -> list[Group]:
    """For rows in order of falling size."""
    groups: list[list[np.ndarray]] = []
    for own in relations:
        last = groups[-1] if groups else []
        is_alike = bool(last) and _SIZE_RATIO * len(own) >= len(last[0])
        if is_alike and len(last) * last[0].size < _PAIRS_AT_ONCE:
            groups[-1].append(own)
        else:
            groups.append([own])
    return [Group(each, device) for each in groups]


class RelationAttention(nn.Module):
    """e_ij = q_i . (k_j + A[r_ij]) / sqrt(d), and z_i = sum_j softmax(e_i)_j (v_j + B[r_ij])."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, size = heads, width // heads
        self.inputs, self.output = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.relation_keys = nn.Parameter(torch.randn(len(TYPES), size))
        self.relation_values = nn.Parameter(torch.randn(len(TYPES), size))

    def forward(self, states: torch.Tensor, groups: Sequence[Group]) -> torch.Tensor:
        parts = self.inputs(states).split([sum(group.layout.lengths) for group in groups])
        return self.output(torch.cat(list(map(self._attend, parts, groups))))

    def _attend(self, projected: torch.Tensor, group: Group) -> torch.Tensor:
        layout = group.layout
        grid = layout.pad(projected).unflatten(2, (3, self.heads, -1))
        query, key, value = grid.permute(2, 0, 3, 1, 4)  # each [rows, heads, nodes, size]
        query = query * query.shape[-1] ** -0.5
        relations = group.relations.long()[:, None].expand(-1, self.heads, -1, -1)
        precise = torch.promote_types(query.dtype, torch.float32)
        by_type = (query @ self.relation_keys.T).to(precise)
        scores = (query @ key.mT).to(precise) + by_type.gather(3, relations)
        weights = scores.masked_fill(~layout.mask[:, None, None], IMPOSSIBLE).softmax(-1)
        weight_of_type = torch.zeros_like(by_type).scatter_add(3, relations, weights)
        mixed = weights @ value + weight_of_type @ self.relation_values
        return layout.unpad(mixed.transpose(1, 2)).flatten(1)


class RelationLayer(nn.Module):
    def __init__(self, width: int, heads: int, inner: int, dropout: float) -> None:
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(width), RelationAttention(width, heads)
        self.feed_forward, self.dropout = feed_forward(width, inner), nn.Dropout(dropout)

    def forward(self, states: torch.Tensor, groups: Sequence[Group]) -> torch.Tensor:
        states = states + self.dropout(self.attention(self.norm(states), groups))
        return states + self.dropout(self.feed_forward(states))
