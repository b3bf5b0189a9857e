"""Finding the places in a `transformers` network where adapters go."""

import torch
from transformers.pytorch_utils import Conv1D

from fw.config import UserError

Modules = dict[str, torch.nn.Module]

_FEED_FORWARD = ("MLP", "Mlp", "ActDense", "MoeBlock", "FeedForward")


def layers(network: torch.nn.Module) -> Modules:
    """The transformer blocks by name, an encoder's before a decoder's."""
    found: Modules = {}
    for name, module in network.named_modules():
        inside = name.startswith(tuple(f"{block}." for block in found))
        if isinstance(module, torch.nn.ModuleList) and not inside:
            found |= {f"{name}.{index}": block for index, block in enumerate(module)}
    return found


def layer_parts(network: torch.nn.Module) -> Modules:
    """Every module of the network's own inside its blocks."""
    return {
        name: module
        for prefix, block in layers(network).items()
        for name, module in block.named_modules(prefix=prefix)
        if "adapters" not in name.split(".")
    }


def linear_layers(network: torch.nn.Module) -> Modules:
    parts = layer_parts(network).items()
    return {name: part for name, part in parts if isinstance(part, torch.nn.Linear | Conv1D)}


def attentions(network: torch.nn.Module) -> Modules:
    """The attention modules that hold their own projections, cross-attention included."""
    holders = {name.rpartition(".")[0] for name in linear_layers(network)}
    parts = layer_parts(network).items()
    return {n: part for n, part in parts if n in holders and "Attention" in type(part).__name__}


def first_in_each_layer(network: torch.nn.Module, what: str) -> list[str]:
    """Each block's "attention" (self-attention comes first) or "feed-forward" module."""
    parts = layer_parts(network).items()
    candidates = (
        list(attentions(network))
        if what == "attention"
        else [name for name, part in parts if type(part).__name__.endswith(_FEED_FORWARD)]
    )
    found = []
    for block in layers(network):
        found += [name for name in candidates if name.startswith(f"{block}.")][:1]
    if not found:
        raise UserError(f"a {type(network).__name__} has no {what} module to adapt. Use lora.")
    return found
