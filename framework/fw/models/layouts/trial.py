"""Putting a network on the fast path, if a trial shows that its results stay the same.

Architectures are too many to list. One that mixes tokens outside attention, or biases attention by
position, gives other logits when its examples are joined.
"""

import logging
from itertools import chain
from typing import Any

import attrs
import torch

from fw.core import pad_rows
from fw.core.text.prefixes import PrefixTree
from fw.models.backbone.traits import Traits
from fw.models.layouts import layers, own_attention
from fw.models.layouts.packing import IMPLEMENTATION, packed_inputs

log = logging.getLogger(__name__)

_ROWS = [[11, 5, 23, 42, 7], [19, 3], [11, 5, 8, 31], [11, 5, 23]]
"""Some begin alike, so that the trial of a causal network is one of the prefix tree."""


@attrs.frozen
class Verdict:
    obstacle: str | None = None
    longest: int | None = None
    """The length beyond which it attends in a way that the fast path does not know."""
    window: int | None = None
    """The sliding one, if a layer of a causal network has reported any."""


@torch.no_grad()
def enable_packing(network: Any, traits: Traits, predicts_next: bool) -> Verdict:
    """Unless it `predicts_next`, the trial compares the states that its head reads.

    The network gets quicker layers whatever the verdict.
    """
    layers.speed_up(network)
    original, config = network.config._attn_implementation, network.config.get_text_config()
    if network.config.is_encoder_decoder:
        if original == "sdpa" and network._can_set_attn_implementation():
            network.set_attn_implementation(IMPLEMENTATION)  # for its kernels, on padded rows
        return Verdict("it is an encoder-decoder")
    if traits.has_auxiliary_loss:
        return Verdict("it has an auxiliary loss")
    if original not in ("sdpa", "eager"):
        return Verdict("it has an attention kernel of its own")
    if getattr(config, "attn_temperature_tuning", False):  # too late for a short trial to show
        return Verdict("it scales attention by a token's place in the row")
    is_replaceable = original == "sdpa" and network._supports_attention_backend
    if network.device.type == "meta":  # it cannot be tried, and most such networks pass
        if not is_replaceable:
            return Verdict("its attention cannot be replaced")
        network.set_attn_implementation(IMPLEMENTATION)
        return Verdict()

    def run(inputs: dict[str, Any]) -> torch.Tensor:
        if predicts_next:
            return network(**inputs, use_cache=False).logits
        return network.base_model(**inputs, use_cache=False)[0]

    ids, mask = pad_rows(_ROWS, network.device)
    expected = run({"input_ids": ids, "attention_mask": mask})[mask.bool()]
    wrapped = own_attention.wrap(network) if traits.is_causal and not is_replaceable else []
    tree = PrefixTree.of(_ROWS) if traits.is_causal else PrefixTree.unshared(_ROWS)
    inputs = packed_inputs(tree, network.device, traits.is_causal, traits.first_position)
    if is_replaceable:
        network.set_attn_implementation(IMPLEMENTATION)
    try:
        if is_replaceable or wrapped:
            logits = run(inputs)[0, list(chain(*tree.paths))]
            windows, tolerance = inputs["fw_packing"].windows, 1e-4 * float(expected.abs().max())
            if len(windows) >= config.num_hidden_layers and logits.allclose(expected, 0, tolerance):
                window = min(filter(None, windows), default=None) if traits.is_causal else None
                return Verdict(longest=_longest(config, windows, traits.is_causal), window=window)
    except Exception:  # whatever the model makes of these inputs, padding still works
        log.debug("The fast path failed its trial.", exc_info=True)
    if is_replaceable:
        network.set_attn_implementation(original)
    for module in wrapped:
        del module.forward
    return Verdict("joining examples would change its results")


def joins_alike(network: Any, traits: Traits) -> bool:
    """Whether a network on the fast path, which has changed since its trial, still passes it."""
    ids, mask = pad_rows(_ROWS, network.device)
    tree = PrefixTree.of(_ROWS) if traits.is_causal else PrefixTree.unshared(_ROWS)
    inputs = packed_inputs(tree, network.device, traits.is_causal, traits.first_position)
    expected = network.base_model(input_ids=ids, attention_mask=mask, use_cache=False)[0]
    found = network.base_model(**inputs, use_cache=False)[0][0, list(chain(*tree.paths))]
    return bool(found.allclose(expected[mask.bool()], 0, 1e-4 * float(expected.abs().max())))


def _longest(config: Any, windows: list[int | None], causal: bool) -> int | None:
    """A window is too long to try, so the layers must report the very ones that the config has."""
    window = getattr(config, "sliding_window", None) or None
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * len(windows)
    expected = [window if kind == "sliding_attention" else None for kind in kinds]
    limits = [getattr(config, "attention_chunk_size", None)]
    if not causal or [each or None for each in windows] != expected:
        limits += [window, *windows]
    return min(filter(None, limits), default=None)
