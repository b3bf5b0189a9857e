"""Faster forms of a few operations, for where torch's own are slow on a CPU."""

import functools
from typing import Any

import numpy as np
import torch

from fw.core.runtime import torch_internals
from fw.core.runtime.devices import autocast_type, has_fast_bf16

ROOM = "fw_room"
"""The attribute of a cache's keys or values that has the whole tensor, with its spare room."""

# Below these sizes, the call costs more than it saves.
_MIN_WEIGHTS, _MIN_ROWS, _MIN_ELEMENTS = 2**16, 4, 2**15
_FEW_ROWS, _MOST_KEYS, _MOST_ARRANGED = 64, 1024, 2**22
_MANY_COLUMNS = 2**13
_BITS_WITHIN_A_BIN = 19
"""Of the 23 in a mantissa, which leaves 16 bins for each power of two."""


def _is_plain(tensor: torch.Tensor) -> bool:
    is_fp32 = tensor.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return is_fp32 and is_eager(tensor)


def is_eager(tensor: torch.Tensor) -> bool:
    """Whether it is on a CPU, where no transformation of torch's rewrites the code."""
    return (
        tensor.is_cpu
        and not torch.compiler.is_compiling()
        and not torch_internals.inside_functorch()
    )


@functools.cache
def prefers_onednn() -> bool:
    """MKL, torch's default, leaves the AVX-512 units of an AMD processor idle.

    The choice rests on the hardware and not on a timing, so that a resumed run makes it again.
    """
    return prefers_onednn_for_logits() and has_wide_onednn()


@functools.cache
def prefers_onednn_for_logits() -> bool:
    """On an AMD processor without those units, MKL is slow only for a matrix of many columns."""
    capabilities: Any = getattr(torch.cpu, "get_capabilities", dict)()  # an older torch has none
    return "AMD" in capabilities.get("cpu_name", "") and torch_internals.onednn_works()


@functools.cache
def has_wide_onednn() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and torch_internals.onednn_works()


def _is_large(rows: torch.Tensor, matrix: torch.Tensor) -> bool:
    return matrix.numel() >= _MIN_WEIGHTS and rows.numel() >= _MIN_ROWS * len(matrix)


def _is_decoding_step(rows: torch.Tensor, matrix: torch.Tensor) -> bool:
    """For a few rows, MKL spends most of its time on rearranging a transposed matrix."""
    has_few_rows = rows.numel() <= _FEW_ROWS * len(matrix)
    return has_few_rows and not matrix.is_contiguous() and not torch.is_grad_enabled()


class _Product(torch.autograd.Function):
    twice_differentiable = True

    @staticmethod
    def forward(ctx: Any, rows: Any, matrix: Any, bias: Any) -> torch.Tensor:
        for_rows, for_matrix, _ = ctx.needs_input_grad
        ctx.save_for_backward(rows if for_matrix else None, matrix if for_rows else None)
        ctx.transposed = not matrix.is_contiguous()
        return torch_internals.onednn_linear(rows, matrix, bias)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        rows, matrix = ctx.saved_tensors
        for_matrix = None
        if rows is not None:
            rows, flat = rows.flatten(0, -2), upstream.flatten(0, -2)
            # In the matrix's own layout, or autograd would copy it into that.
            for_matrix = linear(flat.T, rows).T if ctx.transposed else linear(rows.T, flat)
        return (
            None if matrix is None else linear(upstream, matrix.T),
            for_matrix,
            upstream.flatten(0, -2).sum(0) if ctx.needs_input_grad[2] else None,
        )


def linear(
    rows: torch.Tensor, matrix: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """rows @ matrix + bias."""
    # The sizes come last, or a compiled block would hold only for some of them.
    if _is_plain(rows) and torch.backends.mkldnn.enabled and _is_large(rows, matrix):
        if _is_decoding_step(rows, matrix) and has_wide_onednn():
            return torch_internals.onednn_linear(rows, matrix, bias)
        if prefers_onednn() or (matrix.shape[1] >= _MANY_COLUMNS and prefers_onednn_for_logits()):
            result: torch.Tensor = _Product.apply(rows, matrix, bias)
            return result
    return torch.nn.functional.linear(rows, matrix.T, bias)


def gains_from_arranging(rows: torch.Tensor, weight: torch.Tensor, dtype: torch.dtype) -> bool:
    """For a few rows, oneDNN spends much of its time on bringing a weight into its own layout.

    A copy in that layout is too much memory for a large model.
    """
    is_fitting = _MIN_WEIGHTS <= weight.numel() <= _MOST_ARRANGED and dtype == torch.bfloat16
    has_few_rows = rows.numel() <= _FEW_ROWS * rows.shape[-1] and not torch.is_grad_enabled()
    return is_fitting and has_few_rows and is_eager(rows) and has_fast_bf16() and has_wide_onednn()


def dropout(values: torch.Tensor, rate: float) -> torch.Tensor:
    """NumPy draws the mask several times as fast. Its seed comes from torch's generator."""
    if torch.overrides.has_torch_function_unary(values):  # a mode sees it as it sees torch's own
        result: torch.Tensor = torch.overrides.handle_torch_function(
            dropout, [values], values, rate
        )
        return result
    count = values.numel()
    is_known = values.dtype in (torch.float32, torch.bfloat16) and is_eager(values)
    if not is_known or count < _MIN_ELEMENTS or not 0 < rate < 1:
        return torch.nn.functional.dropout(values, rate)
    seed = int(torch.randint(2**62, (), device="cpu"))
    bits = np.random.SFC64(seed).random_raw((count + 1) // 2).view(np.uint32)[:count]
    kept = torch.from_numpy((bits >= int(rate * 2**32)).view(np.uint8)).view(values.shape)
    if values.dtype == torch.float32:
        return values * kept.float().div_(1 - rate)
    return (values * kept.to(values.dtype)).mul_(1 / (1 - rate))  # bf16 would round that factor


def prefers_plain_attention(query: torch.Tensor, key: torch.Tensor) -> bool:
    """Without AMX, torch's fused kernel is no faster in bf16, and two plain products are.

    They hold every score, so they are only for rows where those are small beside the activations.
    """
    is_bf16 = query.is_cpu and autocast_type(query.device) == torch.bfloat16
    return is_bf16 and is_eager(query) and _has_bf16_without_amx() and key.shape[2] <= _MOST_KEYS


@functools.cache
def _has_bf16_without_amx() -> bool:
    return has_fast_bf16() and not torch.cpu.get_capabilities().get("amx_bf16")


def attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, bias: Any, scale: Any, rate: Any
) -> torch.Tensor:
    """Each [rows, heads, length, size], to [rows, length, heads, size]. Heads may share keys.

    `bias` is None, or is added to scores of [rows, heads, queries, keys].
    """
    rows, heads, length, size = query.shape
    if hasattr(key, ROOM) and hasattr(value, ROOM):  # a product would first copy the part in use
        bias = query.new_zeros(1, 1, 1, key.shape[2]) if bias is None else bias
        key, value = getattr(key, ROOM), getattr(value, ROOM)
        bias = torch.nn.functional.pad(bias, (0, key.shape[2] - bias.shape[-1]), value=-torch.inf)
    stacked = query.reshape(rows * key.shape[1], -1, size)  # those that share keys, in one product
    scale, keys = scale or size**-0.5, key.flatten(0, 1).mT
    if bias is not None and bias.ndim == 2 and heads == key.shape[1]:
        scores = torch.baddbmm(bias, stacked, keys, alpha=scale)
    else:
        scores = torch.baddbmm(stacked.new_empty(()), stacked, keys, beta=0, alpha=scale)
        if bias is not None:
            scores = (scores.view(rows, heads, length, -1) + bias.to(scores.dtype)).view_as(scores)
    weights = dropout(scores.softmax(-1), rate) if rate else scores.softmax(-1)
    return weights.bmm(value.flatten(0, 1)).view(rows, heads, length, -1).transpose(1, 2)


def nucleus_cutoff(chances: torch.Tensor, mass: float) -> float:
    """The least of the largest fp32 `chances` that together reach `mass`, without a whole sort.

    A positive float's leading bits rise with its value, so they serve as the bins of a histogram.
    Only the bin in which the mass is reached is sorted.
    """
    values = chances.detach().numpy()
    bins = values.view(np.int32) >> _BITS_WITHIN_A_BIN
    from_top = np.bincount(bins, values)[::-1].cumsum()
    # Through rounding, the whole may fall short of a mass near 1.
    passed = int(from_top.searchsorted(min(mass, from_top[-1])))
    inside = np.sort(values[bins == len(from_top) - 1 - passed])[::-1]
    missing = mass - from_top[passed - 1] if passed else mass
    return float(inside[min(inside.cumsum(dtype=float).searchsorted(missing), len(inside) - 1)])
