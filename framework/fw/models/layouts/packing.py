"""The fast path: examples joined into one row, and padded only inside attention.

Every other layer treats tokens one by one, so it does no work on padding. In a causal network, a
prefix that several examples share is in that row once. Attention gathers each example's own tokens,
and each token takes its result from the example that owns it.
"""

import logging
from collections.abc import Sequence
from itertools import accumulate, chain
from typing import Any

import attrs
import torch
import transformers
from transformers.integrations.sdpa_attention import (
    repeat_kv,
    sdpa_attention_forward,
    use_gqa_in_sdpa,
)
from transformers.masking_utils import sdpa_mask

from fw.core import to_tensor
from fw.core.runtime.devices import autocast_type
from fw.core.text.prefixes import PrefixTree, count_tokens
from fw.models.layouts import cpu_kernels, own_attention, varlen

log = logging.getLogger(__name__)

IMPLEMENTATION = "fw_packed"
_LONG = 48
"""From this length on, a CPU attends to each example alone, which is cheaper than padding."""


@attrs.define
class Packing:
    """A compiled block reads only its tensors and sizes, so that one graph serves every batch."""

    slots: torch.Tensor
    """Where each of the examples' tokens lies in the padded grid, flattened: [tokens]."""
    bounds: torch.Tensor
    """Where each example starts among those tokens, and where the last ends: [rows + 1]."""
    nodes: torch.Tensor
    """For each of those tokens, its place in the joined row."""
    owners: torch.Tensor
    """For each place in the joined row, the token of the example that owns it."""
    width: int
    lengths: Sequence[int]
    borrowed: Sequence[int]
    """For each example, how many of its first tokens another one owns."""
    causal: bool
    variable_length: bool
    """Whether to try the kernel that needs no padding."""
    variable_window: bool
    """The same for a layer with a sliding window."""
    windows: list[int | None] = attrs.field(factory=list)
    """The sliding window of each layer that has attended through it."""

    @property
    def size(self) -> int:
        """The length of the joined row."""
        return len(self.owners)

    @property
    def rows(self) -> int:
        return len(self.bounds) - 1

    @property
    def _may_share(self) -> bool:
        return self.causal and (torch.compiler.is_compiling() or self.size < len(self.nodes))

    @property
    def _goes_one_by_one(self) -> bool:
        return self.slots.is_cpu and not torch.compiler.is_compiling() and self.width >= _LONG

    def note_layer(self, window: int | None) -> None:
        if not torch.compiler.is_compiling():  # each new count would be compiled anew
            self.windows.append(window)

    def allowed(self, window: int | None) -> torch.Tensor:
        """Which keys each query of a padded row may see: [width, width]."""
        causal = self.slots.new_ones(self.width, self.width, dtype=torch.bool).tril()
        return causal.triu(1 - window) if window else causal

    def attend(
        self, module: torch.nn.Module, states: Sequence[torch.Tensor], options: Any
    ) -> torch.Tensor:
        self.note_layer(window := options.get("sliding_window"))
        is_idle = window and not torch.compiler.is_compiling() and window >= self.width
        window = None if is_idle or not self.causal else window
        has_kernel = self.variable_window if window else self.variable_length
        if has_kernel and varlen.applies(states, options):
            gathered, scale = [self._gather(each, 2) for each in states], options.get("scaling")
            result = varlen.attend(gathered, self.bounds, self.width, scale, self.causal, window)
            return self.owned(result)
        if window:
            query, key, value = map(self.pad, states)
            mask = self.allowed(window)[None, None]
            return self.unpad(_sdpa(module, query, key, value, mask, options))
        if not self.causal:
            return self._attend_both_ways(module, states, options)
        if self._goes_one_by_one:
            return self._attend_one_by_one(module, states, options)
        # The padding is on the right, where causal attention never looks, so no mask is needed.
        query, key, value = map(self.pad, states)
        return self.unpad(_causal(module, query, key, value, options))

    def _attend_one_by_one(
        self, module: torch.nn.Module, states: Sequence[torch.Tensor], options: Any
    ) -> torch.Tensor:
        """Only the tokens that an example owns ask, and all of its tokens answer."""
        own = [n - borrowed for n, borrowed in zip(self.lengths, self.borrowed, strict=True)]
        keys, values = (self._gather(each, 2).split(self.lengths, 2) for each in states[1:])
        examples = zip(states[0].split(own, 2), keys, values, strict=True)
        parts = [_causal(module, q, k, v, options) for q, k, v in examples if q.numel()]
        return torch.cat(parts, 1)

    def _gather(self, joined: torch.Tensor, dimension: int) -> torch.Tensor:
        return joined.index_select(dimension, self.nodes) if self._may_share else joined

    def owned(self, gathered: torch.Tensor) -> torch.Tensor:
        """From all the examples' tokens to the joined row: [1, tokens, ...] to [1, size, ...]."""
        return gathered.index_select(1, self.owners) if self._may_share else gathered

    def _attend_both_ways(
        self, module: torch.nn.Module, states: Sequence[torch.Tensor], options: Any
    ) -> torch.Tensor:
        if self._goes_one_by_one:
            examples = zip(*(each.split(self.lengths, 2) for each in states), strict=True)
            parts = [_both_ways(module, q, k, v, None, options) for q, k, v in examples]
            return torch.cat(parts, 1)
        query, key, value = map(self.pad, states)
        is_real = self.pad_tokens(torch.ones_like(self.slots, dtype=torch.bool))
        return self.unpad(_both_ways(module, query, key, value, is_real[:, None, None], options))

    def pad(self, states: torch.Tensor) -> torch.Tensor:
        """[1, heads, tokens, size] to [rows, heads, width, size]."""
        return self.pad_tokens(states[0].transpose(0, 1)).transpose(1, 2)

    def pad_tokens(self, tokens: torch.Tensor) -> torch.Tensor:
        """[tokens, ...] to [rows, width, ...]."""
        tokens = self._gather(tokens, 0)
        grid = tokens.new_zeros(self.rows * self.width, *tokens.shape[1:])
        return grid.index_copy_(0, self.slots, tokens).unflatten(0, (-1, self.width))

    def unpad(self, grid: torch.Tensor) -> torch.Tensor:
        """[rows, width, ...] to [1, tokens, ...]."""
        return self.owned(grid.flatten(0, 1).index_select(0, self.slots)[None])


def _sdpa(module: Any, query: Any, key: Any, value: Any, mask: Any, options: Any) -> torch.Tensor:
    if cpu_kernels.prefers_plain_attention(query, key):
        if (is_causal := options.get("is_causal")) is None:
            is_causal = getattr(module, "is_causal", True)
        if mask is None and is_causal and query.shape[2] > 1:
            mask = _future(query, key, 0)
        elif mask is not None and mask.dtype == torch.bool:  # finite, as a row may see no key
            mask = torch.where(mask, 0, torch.finfo(torch.bfloat16).min / 2)
        if (bias := options.get("position_bias")) is not None:
            mask = bias if mask is None else bias + mask
        return _by_products(query, key, value, mask, options)
    # Among the fused kernels only flash attention shares keys between heads. Without it, as in
    # fp32 or on a T4, torch would take the kernel whose memory is quadratic.
    groups = query.shape[1] // key.shape[1]
    if groups > 1 and query.shape[2] == 1 and query.is_cpu and mask is None:
        # Given a mask, transformers reads each key once for all the heads that share it.
        mask = query.new_zeros(1, 1, 1, key.shape[2])
    is_shared = groups > 1 and query.shape[2] > 1 and use_gqa_in_sdpa(mask, key, value)
    if is_shared and query.is_cuda and not _has_flash(query.device):
        key, value = repeat_kv(key, groups), repeat_kv(value, groups)
    result: torch.Tensor = sdpa_attention_forward(module, query, key, value, mask, **options)[0]
    return result


def _has_flash(device: torch.device) -> bool:
    return autocast_type(device) is not None and torch.cuda.get_device_capability(device) >= (8, 0)


def _causal(module: Any, query: Any, key: Any, value: Any, options: Any) -> torch.Tensor:
    """Each [rows, heads, length, size], to [rows, length, heads, size].

    If there are fewer queries than keys, they are those of the last tokens.
    """
    earlier = key.shape[2] - query.shape[2]
    has_slow_dropout = _has_slow_dropout(query, key, options)
    if not (earlier or has_slow_dropout):
        return _sdpa(module, query, key, value, None, options)
    future = _future(query, key, earlier)
    if has_slow_dropout:
        return _by_products(query, key, value, future, options)
    is_plain = cpu_kernels.prefers_plain_attention(query, key)
    if is_plain or options.get("dropout") or key.shape[-1] != value.shape[-1]:
        return _sdpa(module, query, key, value, future[None, None], options)
    # Given a mask, transformers repeats shared keys for each head, which a CPU does not need.
    return torch.nn.functional.scaled_dot_product_attention(
        query, key, value, future, scale=options.get("scaling"), enable_gqa=True
    ).transpose(1, 2)


def _both_ways(
    module: Any, query: Any, key: Any, value: Any, mask: Any, options: Any
) -> torch.Tensor:
    """`mask` marks the real keys, if there is padding: [rows, 1, 1, length]."""
    if not _has_slow_dropout(query, key, options):
        return _sdpa(module, query, key, value, mask, options | {"is_causal": False})
    bias = None if mask is None else torch.where(mask, 0, -torch.inf)
    return _by_products(query, key, value, bias, options)


def _has_slow_dropout(query: Any, key: Any, options: Any) -> bool:
    """torch's fused kernel for a CPU has no dropout, and its stand-in draws masks slowly."""
    is_plain = options.get("position_bias") is None and query.shape[1] == key.shape[1]
    return bool(options.get("dropout") and query.is_cpu and is_plain)


def _future(query: Any, key: Any, earlier: int) -> torch.Tensor:
    """Added to the scores, it hides the keys after each query."""
    dtype = autocast_type(query.device) or query.dtype
    hidden: torch.Tensor = query.new_full((query.shape[2], key.shape[2]), -torch.inf, dtype=dtype)
    return hidden.triu_(earlier + 1)


def _by_products(query: Any, key: Any, value: Any, bias: Any, options: Any) -> torch.Tensor:
    scale, rate = options.get("scaling"), options.get("dropout")
    return cpu_kernels.attention(query, key, value, bias, scale, rate)


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    fw_packing: Packing | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    if fw_packing is None:
        return _sdpa(module, query, key, value, attention_mask, options), None
    return fw_packing.attend(module, (query, key, value), options), None


transformers.AttentionInterface.register(IMPLEMENTATION, _attention)
transformers.AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)


def packed_inputs(
    tree: PrefixTree,
    device: torch.device,
    causal: bool = True,
    first_position: int = 0,
    window: int | None = None,
) -> dict[str, Any]:
    """Only a `causal` network can take a tree that shares anything.

    `window` is the sliding one that its layers have, if any has one.
    """
    lengths, tokens = list(map(len, tree.rows)), tree.tokens()
    width, bounds = max(lengths), [0, *accumulate(lengths)]
    slots = [row * width + offset for row, length in enumerate(lengths) for offset in range(length)]
    nodes, owners = _sharing(tree, bounds, device)
    packing = Packing(
        slots=to_tensor(slots, device),
        bounds=to_tensor(bounds, device, torch.int32),
        nodes=nodes,
        owners=owners,
        width=width,
        lengths=lengths,
        borrowed=tree.borrowed,
        causal=causal,
        variable_length=varlen.available(device, causal),
        variable_window=bool(window) and varlen.available(device, causal, windowed=True),
    )
    count_tokens(len(slots), len(tokens))
    # Any four-dimensional mask stops transformers from building one of tokens x tokens.
    mask = to_tensor([[[[1]]]], device, torch.bool)
    setattr(mask, own_attention.PACKING, packing)
    return {
        "input_ids": to_tensor([tokens], device),
        "position_ids": packing.owned(packing.slots[None] % width + first_position),
        "attention_mask": mask,
        "fw_packing": packing,
    }


def _sharing(
    tree: PrefixTree, bounds: Sequence[int], device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    """A packing's `nodes` and `owners`."""
    if not tree.is_shared:  # two tensors, since a graph is also compiled for which are the same
        return torch.arange(bounds[-1], device=device), torch.arange(bounds[-1], device=device)
    spans = zip(bounds, tree.borrowed, bounds[1:], strict=False)
    owned = [token for start, borrowed, end in spans for token in range(start + borrowed, end)]
    nodes = list(chain.from_iterable(tree.paths))
    return to_tensor(nodes, device), to_tensor(owned, device)


def padded_paths(rows: Sequence[Sequence[int]]) -> list[range]:
    """As a tree's `paths`, for a padded batch: the flat position of each row's tokens."""
    width = max(map(len, rows))
    return [range(number * width, number * width + len(row)) for number, row in enumerate(rows)]
