"""Putting a network on the fast path, if a trial shows that its results stay the same.

Architectures are too many to list. One that mixes tokens outside attention, or biases attention by
position, gives other logits when its examples are joined.
"""

import logging
from collections.abc import Callable
from itertools import chain
from typing import Any

import attrs
import torch

from fw.core import pad_rows
from fw.core.building import conditions
from fw.core.text.prefixes import PrefixTree
from fw.models.backbone import configs
from fw.models.layouts import own_attention
from fw.models.layouts.packing import IMPLEMENTATION, packed_inputs

log = logging.getLogger(__name__)

_ROWS = [[11, 5, 23, 42, 7], [19, 3], [11, 5, 8, 31], [11, 5, 23]]
"""Some begin alike, so that the trial of a causal network is one of the prefix tree."""


@attrs.frozen
class Verdict:
    obstacle: str | None = None
    longest: int | None = None
    """The length beyond which it attends in a way that the fast path does not know."""


@torch.no_grad()
def enable_packing(network: Any, causal: bool = True, predicts_next: bool = True) -> Verdict:
    """Unless it `predicts_next`, the trial compares the states that its head reads."""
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

    def run(inputs: dict[str, Any]) -> torch.Tensor:
        if predicts_next:
            return network(**inputs, use_cache=False).logits
        return network.base_model(**inputs, use_cache=False)[0]

    ids, mask = pad_rows(_ROWS, network.device)
    expected = run({"input_ids": ids, "attention_mask": mask})[mask.bool()]
    wrapped = own_attention.wrap(network) if causal and not is_replaceable else []
    first = 0 if predicts_next else configs.first_position(network)
    tree = PrefixTree.of(_ROWS) if causal else PrefixTree.unshared(_ROWS)
    inputs, nodes = packed_inputs(tree, network.device, causal, first), list(chain(*tree.paths))
    if is_replaceable:
        network.set_attn_implementation(IMPLEMENTATION)
    if (is_replaceable or wrapped) and (
        verdict := _try(network, lambda given: run(given)[0, nodes], inputs, expected)
    ):
        return verdict
    if is_replaceable:
        network.set_attn_implementation(original)
    for module in wrapped:
        del module.forward
    return Verdict("joining examples would change its results")


def _try(
    network: Any,
    run: Callable[[dict[str, Any]], torch.Tensor],
    inputs: dict[str, Any],
    expected: torch.Tensor,
) -> Verdict | None:
    config = network.config.get_text_config()
    try:
        logits = run(inputs)
        windows, tolerance = inputs["fw_packing"].windows, 1e-4 * float(expected.abs().max())
        if len(windows) >= config.num_hidden_layers and logits.allclose(expected, 0, tolerance):
            return Verdict(longest=_longest(config, windows, inputs["fw_packing"].causal))
    except Exception:  # whatever the model makes of these inputs, padding still works
        log.debug("The fast path failed its trial.", exc_info=True)
    return None


def _longest(config: Any, windows: list[int | None], causal: bool) -> int | None:
    """A window is too long to try, so the layers must report the very ones that the config has."""
    window = getattr(config, "sliding_window", None) or None
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * len(windows)
    expected = [window if kind == "sliding_attention" else None for kind in kinds]
    limits = [getattr(config, "attention_chunk_size", None)]
    if not causal or [each or None for each in windows] != expected:
        limits += [window, *windows]
    return min(filter(None, limits), default=None)
