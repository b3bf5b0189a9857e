"""Every use of a part of torch that is not public. Each has a safe answer for when that is gone.

A step on a GPU calls none of them, unless it takes a second derivative and so has its graph read.
"""

import functools
import logging
from typing import Any

import torch

log = logging.getLogger(__name__)


def inside_functorch() -> bool:
    """Whether `vmap` or `grad` is active. In doubt it is, so that torch's own kernels run."""
    try:
        return bool(torch._C._are_functorch_transforms_active())
    except AttributeError:
        return True


def onednn_linear(
    rows: torch.Tensor, matrix: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    """rows @ matrix + bias, on a CPU. Call it only if `onednn_works`."""
    if not (matrix.is_contiguous() or matrix.T.is_contiguous()):
        matrix = matrix.contiguous()
    result: torch.Tensor = torch.ops.mkldnn._linear_pointwise(rows, matrix.T, bias, "none", [], "")
    return result


def onednn_works() -> bool:
    probe = torch.arange(64.0, device="cpu").view(8, 8)
    try:
        result = onednn_linear(probe, probe, probe[0])
    except (AttributeError, RuntimeError, TypeError):
        log.debug("oneDNN failed its self-test.", exc_info=True)
        return False
    return torch.equal(result, torch.addmm(probe[0], probe, probe))


def function_class(node: Any) -> type | None:
    """The `autograd.Function` that made a node of the graph, if that can be told."""
    return getattr(node, "_forward_cls", None)


def is_recomputed(node: Any) -> bool:
    """Whether activation checkpointing holds one of the tensors that the node has saved."""
    for name in _saved_tensor_names(node.__class__):
        hook = getattr(getattr(node, name), "unpack_hook", None)
        if hook and hook.__module__ == "torch.utils.checkpoint":
            return True
    return False


@functools.cache
def _saved_tensor_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]
