"""torch's variable-length attention on CUDA, which needs no padding at all."""

import functools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fw.base.errors import summarize

log = logging.getLogger(__name__)


def _kernel(*arguments: Any, **options: Any) -> torch.Tensor:
    from torch.nn.attention.varlen import varlen_attn

    return torch.as_tensor(varlen_attn(*arguments, **options), device=arguments[0].device)


def applies(states: Sequence[torch.Tensor], options: Mapping[str, Any]) -> bool:
    """The kernel has no dropout or bias, and wants one small head size for all three inputs."""
    size, *other_sizes = {each.shape[-1] for each in states}
    plain = options.get("position_bias") is None and not options.get("dropout")
    return plain and not other_sizes and size % 8 == 0 and size <= 256


def attend(
    states: Sequence[torch.Tensor],
    bounds: torch.Tensor,
    longest: int,
    scale: float | None,
    causal: bool = True,
) -> torch.Tensor:
    """Query, key and value, each [1, heads, tokens, size], to [1, tokens, heads, size]."""
    half = torch.get_autocast_dtype(bounds.device.type)
    query, key, value = (each[0].transpose(0, 1).to(half) for each in states)
    if (groups := query.shape[1] // key.shape[1]) > 1:
        key, value = (each.repeat_interleave(groups, dim=1) for each in (key, value))
    window = (-1, 0) if causal else (-1, -1)
    return _kernel(
        query, key, value, bounds, bounds, longest, longest, scale=scale, window_size=window
    )[None]


def available(device: torch.device, causal: bool = True) -> bool:
    """It is a flash kernel, so whoever turns those off, as for a second derivative, is obeyed."""
    wanted = torch.is_autocast_enabled("cuda") and torch.backends.cuda.flash_sdp_enabled()
    return device.type == "cuda" and wanted and passes_self_test(device, causal)


@functools.cache
def passes_self_test(device: torch.device, causal: bool = True) -> bool:
    """Whether this torch and this device have the kernel, and it agrees with plain attention."""
    states = torch.arange(3 * 2 * 7 * 16, device=device).sin().view(3, 1, 2, 7, 16)
    bounds = torch.tensor([0, 3, 7], dtype=torch.int32, device=device)
    attention = functools.partial(
        torch.nn.functional.scaled_dot_product_attention, is_causal=causal, scale=0.5
    )
    expected = torch.cat([attention(*part) for part in states.split([3, 4], dim=3)], dim=2)
    try:
        result = attend(list(states), bounds, 4, 0.5, causal).transpose(1, 2)
        problem = None if result.float().allclose(expected.float(), atol=0.05) else "wrong results"
    except Exception as error:  # an older torch or GPU fails in many ways
        problem = summarize(error)
    if problem:
        log.info(
            "Variable-length attention is not available (%s), so attention is padded.", problem
        )
    return problem is None
