"""Quicker layers for a `transformers` network. They keep its weights, and its mathematics."""

from typing import Any

import torch
from transformers.activations import NewGELUActivation

from fw.models.backbone.casting import CastingConv1D, CastingLinear, is_mixed
from fw.models.layouts import cpu_kernels


class _Linear(CastingLinear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if is_mixed(input, self.weight):
            return super().forward(input)
        return cpu_kernels.linear(input, self.weight.T, self.bias)


class _Conv1D(CastingConv1D):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if is_mixed(x, self.weight):
            return super().forward(x)
        return cpu_kernels.linear(x, self.weight, self.bias)


class _Dropout(torch.nn.Dropout):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return cpu_kernels.dropout(input, self.p) if self.training else input


_FASTER = {CastingLinear: _Linear, CastingConv1D: _Conv1D, torch.nn.Dropout: _Dropout}


def speed_up(network: Any) -> None:
    for parent in network.modules():
        for name, child in parent.named_children():
            # Eight operations, where torch needs one. BLOOM's also has no second derivative.
            if isinstance(child, NewGELUActivation) or type(child).__name__ == "BloomGelu":
                setattr(parent, name, torch.nn.GELU(approximate="tanh"))
            elif type(child) in _FASTER:
                child.__class__ = _FASTER[type(child)]
