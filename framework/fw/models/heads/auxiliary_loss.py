"""What a network adds to its cross-entropy, such as a router's loss for balancing its experts.

Each family has its own formula, so this is the network's own loss less the cross-entropy.
"""

import re
from typing import Any

import torch

_IGNORED = -100
_SETTINGS = re.compile("router|aux_loss|z_loss")


def is_plausible(config: Any) -> bool:
    """Whether it has any setting for one. Only a trial can tell whether that is in force."""
    settings = config.to_dict() | config.get_text_config().to_dict()
    return any(value and _SETTINGS.search(key) for key, value in settings.items())


def logits_and_loss(
    network: Any, inputs: dict[str, Any], scored: torch.Tensor, targets: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """For padded `inputs` with every token: the logits at `scored`, and the auxiliary loss."""
    has_decoder = "decoder_input_ids" in inputs
    ids = inputs["decoder_input_ids" if has_decoder else "input_ids"]
    places = scored if has_decoder else scored + 1  # a causal network shifts its labels itself
    labels = torch.full_like(ids, _IGNORED).flatten().index_copy(0, places, targets).view_as(ids)
    output = network(**inputs, labels=labels)
    logits = output.logits.flatten(0, -2).index_select(0, scored)
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return logits, output.loss - torch.nn.functional.cross_entropy(wide, targets)
