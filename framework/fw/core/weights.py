"""Listing, copying and fingerprinting a module's weights."""

import copy
import hashlib
from typing import TypeVar

import torch

AnyModule = TypeVar("AnyModule", bound=torch.nn.Module)


def structural_copy(module: AnyModule) -> AnyModule:
    """New modules and parameters over the same memory. Replace its weights; never write to them."""
    shared = {id(p): torch.nn.Parameter(p.data, p.requires_grad) for p in module.parameters()}
    return copy.deepcopy(module, shared)


def weights(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Parameters and persistent buffers. A tied weight stands once, under its first name."""
    named = {
        id(tensor): (name, tensor)
        for name, tensor in reversed(model.state_dict(keep_vars=True).items())
    }
    return dict(sorted(named.values(), key=lambda pair: pair[0]))


def fingerprint(tensor: torch.Tensor) -> str:
    """A hash of the row and column sums of a tensor's bits.

    Integer sums are exact on any device, and only the sums have to leave it.
    """
    integer = torch.int32 if tensor.element_size() % 4 == 0 else torch.uint8
    bits = torch.atleast_2d(tensor.detach()).contiguous().view(integer).flatten(1)
    digest = hashlib.sha256(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
    for dimension in (0, 1):
        digest.update(bits.sum(dimension, dtype=torch.int32).cpu().numpy().tobytes())
    return digest.hexdigest()[:16]
