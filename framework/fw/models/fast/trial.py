"""Putting a network on the fast path, if a trial shows that its results stay the same.

Architectures are too many to list. One that mixes tokens outside attention, or biases attention by
position, gives other logits when its examples are joined.
"""

import logging
from typing import Any

import attrs
import torch

from fw.core import pad_rows
from fw.core.building import conditions
from fw.models.fast import own_attention
from fw.models.fast.packing import IMPLEMENTATION, packed_inputs

log = logging.getLogger(__name__)

_ROWS = [[11, 5, 23, 42, 7], [19, 3], [8, 31, 2]]


@attrs.frozen
class Verdict:
    obstacle: str | None = None
    longest: int | None = None
    """The length beyond which it attends in a way that the fast path does not know."""


@torch.no_grad()
def enable_packing(network: Any) -> Verdict:
    original, config = network.config._attn_implementation, network.config.get_text_config()
    if original not in ("sdpa", "eager"):
        return Verdict("it has an attention kernel of its own")
    if getattr(config, "attn_temperature_tuning", False):  # too late for a short trial to show
        return Verdict("it scales attention by a token's place in the row")
    is_replaceable = original == "sdpa" and network._supports_attention_backend
    if conditions().weightless:  # it cannot be tried, and most such networks pass
        if not is_replaceable:
            return Verdict("its attention cannot be replaced")
        network.set_attn_implementation(IMPLEMENTATION)
        return Verdict()
    ids, mask = pad_rows(_ROWS, network.device)
    expected = network(input_ids=ids, attention_mask=mask, use_cache=False).logits[mask.bool()]
    wrapped = [] if is_replaceable else own_attention.wrap(network)
    if is_replaceable:
        network.set_attn_implementation(IMPLEMENTATION)
    if (is_replaceable or wrapped) and (verdict := _try(network, expected)):
        return verdict
    if is_replaceable:
        network.set_attn_implementation(original)
    for module in wrapped:
        del module.forward
    return Verdict("joining examples would change its results")


def _try(network: Any, expected: torch.Tensor) -> Verdict | None:
    config, inputs = network.config.get_text_config(), packed_inputs(_ROWS, network.device)
    try:
        logits = network(**inputs, use_cache=False).logits[0]
        windows, tolerance = inputs["fw_packing"].windows, 1e-4 * float(expected.abs().max())
        if len(windows) >= config.num_hidden_layers and logits.allclose(expected, 0, tolerance):
            return Verdict(longest=_longest(config, windows))
    except Exception:  # whatever the model makes of these inputs, padding still works
        log.debug("The fast path failed its trial.", exc_info=True)
    return None


def _longest(config: Any, windows: list[int | None]) -> int | None:
    """A window is too long to try, so the layers must report the very ones that the config has."""
    window = getattr(config, "sliding_window", None) or None
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * len(windows)
    expected = [window if kind == "sliding_attention" else None for kind in kinds]
    limits = [getattr(config, "attention_chunk_size", None)]
    if [each or None for each in windows] != expected:
        limits += [window, *windows]
    return min(filter(None, limits), default=None)
