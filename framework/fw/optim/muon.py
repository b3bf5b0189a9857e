"""Muon for a whole model."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any, Literal

import torch
from torch.optim.optimizer import ParamsT

from fw.config import Count, Fraction, NonNegative, Positive, register
from fw.optim.optimizers import Betas

_OF_BOTH = ("lr", "weight_decay")
_OF_MUON = (*_OF_BOTH, "momentum", "nesterov", "ns_coefficients", "eps", "ns_steps", "adjust_lr_fn")


@register("optimizer", "muon")
class Muon(torch.optim.Optimizer):
    """torch's Muon for the hidden matrices, and AdamW at the same rate for everything else.

    Muon orthogonalises each update. That is defined for matrices alone, and is not meant for
    embeddings and output layers.

    Args:
        ns_coefficients: The three coefficients of the Newton-Schulz iteration.
        ns_steps: How many of those iterations orthogonalise an update.
        adjust_lr_fn: How a matrix's shape scales its rate. With `match_rms_adamw`, the rates that
            suit AdamW suit Muon too.
        adamw_betas: The `betas` for the parameters that AdamW updates.
        lr: The learning rate, which is the peak of any schedule.
        weight_decay: How strongly the weights are pulled towards zero.
        momentum: The decay of the running sum or mean of the gradient.
        nesterov: Whether the update looks one step ahead along the momentum.
        eps: It is added to a denominator, to keep an update finite.
    """

    supports_sharding = False

    def __init__(
        self,
        params: ParamsT,
        lr: NonNegative = 1e-3,
        weight_decay: NonNegative = 0.1,
        momentum: Fraction = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: Positive = 1e-7,
        ns_steps: Count = 5,
        adjust_lr_fn: Literal["original", "match_rms_adamw"] = "original",
        adamw_betas: Betas = (0.9, 0.95),
    ) -> None:
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
            "adamw_betas": adamw_betas,
            "knows_layouts": True,  # it is saved, so a stage keeps the rule that it began with
        }
        super().__init__(params, defaults)
        self.embeddings: Collection[torch.Tensor] = set()
        """The matrices that AdamW updates. The `Updater` sets them."""
        self.transposed: Collection[torch.Tensor] = set()
        """Those that are stored as [inputs, outputs]. It sets these too."""

    def orthogonalises(self, weight: torch.Tensor) -> bool:
        return weight.ndim == 2 and weight not in self.embeddings

    def step(self, closure: Callable[[], float] | None = None) -> None:  # type: ignore[override]
        if closure is not None:
            raise TypeError("Muon takes no closure")
        for group in self.param_groups:
            by_factor = defaultdict(list)
            for matrix in filter(self.orthogonalises, group["params"]):
                by_factor[self._rate_factor(matrix, group)].append(matrix)
            for factor, matrices in by_factor.items():
                settings = {key: group[key] for key in _OF_MUON}
                settings["lr"] = group["lr"] * factor
                settings["weight_decay"] = group["weight_decay"] / factor  # its step stays the same
                self._step_with(torch.optim.Muon(matrices, **settings))
            if others := [each for each in group["params"] if not self.orthogonalises(each)]:
                settings = {key: group[key] for key in _OF_BOTH}
                self._step_with(torch.optim.AdamW(others, betas=group["adamw_betas"], **settings))

    def _rate_factor(self, matrix: torch.Tensor, group: dict[str, Any]) -> float:
        """torch scales a rate by sqrt(max(1, rows / columns)), taking the rows for outputs."""
        is_upside_down = group["adjust_lr_fn"] == "original" and matrix in self.transposed
        if is_upside_down and group.get("knows_layouts"):
            return math.sqrt(matrix.shape[1] / matrix.shape[0])
        return 1.0

    def _step_with(self, optimizer: Any) -> None:
        """torch's optimizer only lends its rule. The settings and the state stay here."""
        optimizer.state = self.state
        optimizer.step()
