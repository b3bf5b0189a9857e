"""Any oracle as a reward."""

from collections.abc import Sequence

import torch

from fw import Example, register
from fw_dinado.judging import Oracle, ask


@register("reward", "oracle")
class OracleReward:
    """1 for a text that `oracle` accepts, and else 0.

    Args:
        oracle: A text that it accepts gets 1, and any other 0.
    """

    def __init__(self, oracle: Oracle) -> None:
        self.oracle, self._device = oracle, torch.device("cpu")

    def to(self, device: torch.device) -> None:
        self._device = device

    def __call__(self, examples: Sequence[Example], texts: Sequence[str]) -> list[float]:
        prompts, stripped = [each.prompt_text for each in examples], [t.strip() for t in texts]
        return list(map(float, ask(self.oracle, prompts, stripped, self._device)))
