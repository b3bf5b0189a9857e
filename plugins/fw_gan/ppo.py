"""The PPO variant's settings, and its likelihood ratio as a classifier estimates it."""

from collections.abc import Mapping
from typing import Any

import attrs
import torch

from fw import Lazy, UpdateRule
from fw.config import Count, NonNegative, Positive
from fw.core import Discriminator, Runtime
from fw_gan.losses import odds_of_fake


@attrs.frozen(kw_only=True)
class Ppo(UpdateRule):
    """The classifier and its update rule. Fakes are weighed within `group_size` rows."""

    classifier: Lazy[Discriminator] = Lazy("discriminator", {"name": "cnn", "slices": 1})
    """The network whose odds give the ratio of the new samples to the old."""
    optimizer: Lazy[torch.optim.Optimizer] = Lazy("optimizer", {"name": "adam", "lr": 6.25e-5})
    clip_grad: Positive | None = 1.0
    clip_ratio: NonNegative = 0.4
    """A sample's ratio counts up to 1 plus this."""
    refresh_every_n: Count = 20
    """The stored odds are replaced at the multiples of this step."""
    group_size: Count | None = None
    """The number of rows within which samples are weighed. By default it is the batch."""


class Ratios:
    """As published, a row's stored odds are those of an earlier, unrelated sample in that row."""

    def __init__(self, settings: Ppo, spans: int, rows: int, runtime: Runtime) -> None:
        self._settings, self._ranks = settings, runtime.ranks
        self._stored = torch.zeros(spans, rows, dtype=torch.float64, device=runtime.device)
        self._filled = self._refreshing = False

    def begin(self, step: int) -> None:
        self._refreshing = not self._filled or step % self._settings.refresh_every_n == 0
        if self._refreshing:
            self._stored.zero_()

    def clipped(self, logits: torch.Tensor, span: int, rows: range) -> torch.Tensor:
        stored = self._stored[span, rows.start : rows.stop]
        if self._refreshing:
            stored.copy_(odds_of_fake(logits.detach()))
        ratio = odds_of_fake(logits, stored.to(logits.dtype, copy=True))
        return ratio.clamp(max=1 + self._settings.clip_ratio)

    def finish(self) -> None:
        """Every rank learns every row's odds, so that a resume may deal the rows out otherwise."""
        self._filled = True
        if self._refreshing and self._ranks.size > 1:
            torch.distributed.all_reduce(self._stored)

    def state_dict(self) -> dict[str, Any]:
        return {"stored": self._stored, "filled": self._filled}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._stored.copy_(state["stored"])
        self._filled = state["filled"]
