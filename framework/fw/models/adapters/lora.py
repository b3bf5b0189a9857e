"""Low-rank adaptation (Hu et al., 2021)."""

from collections.abc import Sequence

import attrs
import torch
from transformers.pytorch_utils import Conv1D

from fw.base.errors import located
from fw.base.patterns import select
from fw.config import Count, Fraction, Positive, UserError, register
from fw.models.adapters import sites


class LowRank(torch.nn.Module):
    """(alpha / rank) * up(down(x)), which starts at zero."""

    def __init__(self, target: torch.nn.Module, rank: int, alpha: float, dropout: float) -> None:
        super().__init__()
        self.transposed = isinstance(target, Conv1D)  # GPT-2 stores weights as [in, out]
        shape = target.get_parameter("weight").shape
        inputs, outputs = shape if self.transposed else reversed(shape)
        self.rank, self.alpha = rank, alpha
        self.dropout = torch.nn.Dropout(dropout)
        self.down = torch.nn.Linear(inputs, rank, bias=False)
        self.up = torch.nn.Linear(rank, outputs, bias=False)
        torch.nn.init.zeros_(self.up.weight)

    def forward(self, inputs: torch.Tensor, outputs: torch.Tensor) -> torch.Tensor:
        # Scale where the tensor is narrow.
        return self.up(self.down(self.dropout(inputs)) * (self.alpha / self.rank))

    def weight_change(self) -> torch.Tensor:
        change = self.up.weight @ self.down.weight * (self.alpha / self.rank)
        return change.T if self.transposed else change


@register("adapter", "lora")
@attrs.frozen
class Lora:
    """Low-rank updates to the linear layers that `targets` match (default: attention's own).

    `alpha` defaults to twice the rank.
    """

    rank: Count = 8
    alpha: Positive | None = None
    dropout: Fraction = 0.0
    targets: Sequence[str] | None = None

    def modules(self, network: torch.nn.Module) -> dict[str, torch.nn.Module]:
        linear, attentions = sites.linear_layers(network), sites.attentions(network)
        with located(".targets"):
            names = [name for name in linear if name.rpartition(".")[0] in attentions]
            if self.targets is not None:
                names = select(linear, self.targets, "linear layer in the model's blocks")
            if not names:
                raise UserError("this model has no attention projections. Name the layers.")
        alpha = self.alpha or 2.0 * self.rank
        return {name: LowRank(linear[name], self.rank, alpha, self.dropout) for name in names}
