"""Finding out what a network does to its output layer's result, such as scaling or capping it."""

from collections.abc import Callable
from typing import Any

import attrs
import torch

from fw.core.runtime.devices import set_autocast


@attrs.frozen
class LogitChange:
    """cap * tanh(scale * logits / cap), plus the network's `final_logits_bias`."""

    scale: float = 1.0
    cap: float | None = None
    biased: bool = False

    def __call__(self, network: Any, logits: torch.Tensor) -> torch.Tensor:
        if self.scale != 1:
            logits = logits * self.scale
        if self.cap:
            logits = (logits / self.cap).tanh() * self.cap
        return logits + network.final_logits_bias[0] if self.biased else logits


@torch.no_grad()
def find_change(network: Any, run: Callable[[], torch.Tensor]) -> LogitChange | None:
    """`run` gives the logits of one token. The result is None if no such change explains them."""
    head = network.get_output_embeddings()
    if head is None:
        return None
    given: list[torch.Tensor] = []

    def replace(_head: Any, _inputs: Any, output: torch.Tensor) -> torch.Tensor:
        dtype = torch.promote_types(output.dtype, torch.float32)
        ramp = torch.linspace(1, 40, output.shape[-1], device=output.device, dtype=dtype)
        ramp[1::2] *= -1
        given.append(ramp)
        return ramp.expand_as(output).clone()

    with head.register_forward_hook(replace), set_autocast(network.device, None):
        logits = run().flatten()
    if len(given) != 1 or given[0].shape != logits.shape:
        return None
    logits = logits.to(given[0].dtype)
    cap = getattr(network.config.get_text_config(), "final_logit_softcapping", None)
    biased = hasattr(network, "final_logits_bias")
    for change in (LogitChange(1.0, cap, biased), LogitChange(float(logits[0]))):
        if change(network, given[0]).allclose(logits, rtol=1e-6, atol=1e-6):
            return change
    return None
