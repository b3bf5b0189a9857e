"""Quicker forms of three operations, for where torch's own are slow on a CPU."""

import functools
import logging
from typing import Any

import numpy as np
import torch

log = logging.getLogger(__name__)

# Below these sizes, the call costs more than it saves.
_FEWEST_WEIGHTS, _FEWEST_ROWS, _FEWEST_ELEMENTS = 2**16, 4, 2**15


def _is_plain(tensor: torch.Tensor) -> bool:
    eager = not torch.compiler.is_compiling() and not torch._C._are_functorch_transforms_active()
    on_cpu = tensor.is_cpu and not torch.is_autocast_enabled("cpu")
    return eager and on_cpu and tensor.dtype == torch.float32


def _onednn(rows: torch.Tensor, matrix: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    if not (matrix.is_contiguous() or matrix.T.is_contiguous()):
        matrix = matrix.contiguous()
    result: torch.Tensor = torch.ops.mkldnn._linear_pointwise(rows, matrix.T, bias, "none", [], "")
    return result


@functools.cache
def prefers_onednn() -> bool:
    """MKL, torch's default, leaves the AVX-512 units of an AMD processor idle.

    The choice rests on the hardware and not on a timing, so that a resumed run makes it again.
    """
    known: Any = getattr(torch.cpu, "get_capabilities", dict)()
    if (
        "AMD" not in known.get("cpu_name", "")
        or torch.backends.cpu.get_cpu_capability() != "AVX512"
    ):
        return False
    probe = torch.arange(64.0, device="cpu").view(8, 8)
    try:
        return torch.equal(_onednn(probe, probe, probe[0]), torch.addmm(probe[0], probe, probe))
    except (AttributeError, RuntimeError, TypeError):  # the operator is not a public one
        log.debug("oneDNN failed its trial.", exc_info=True)
        return False


class _Product(torch.autograd.Function):
    twice_differentiable = True

    @staticmethod
    def forward(ctx: Any, rows: Any, matrix: Any, bias: Any) -> torch.Tensor:
        for_rows, for_matrix, _ = ctx.needs_input_grad
        ctx.save_for_backward(rows if for_matrix else None, matrix if for_rows else None)
        ctx.transposed = not matrix.is_contiguous()
        return _onednn(rows, matrix, bias)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        rows, matrix = ctx.saved_tensors
        for_matrix = None
        if rows is not None:
            rows, flat = rows.flatten(0, -2), upstream.flatten(0, -2)
            # In the matrix's own layout, or autograd would copy it into that.
            for_matrix = linear(flat.T, rows).T if ctx.transposed else linear(rows.T, flat)
        return (
            None if matrix is None else linear(upstream, matrix.T),
            for_matrix,
            upstream.flatten(0, -2).sum(0) if ctx.needs_input_grad[2] else None,
        )


def linear(
    rows: torch.Tensor, matrix: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """rows @ matrix + bias."""
    large = matrix.numel() >= _FEWEST_WEIGHTS and rows.numel() >= _FEWEST_ROWS * len(matrix)
    if large and _is_plain(rows) and torch.backends.mkldnn.enabled and prefers_onednn():
        result: torch.Tensor = _Product.apply(rows, matrix, bias)
        return result
    return torch.nn.functional.linear(rows, matrix.T, bias)


def dropout(values: torch.Tensor, rate: float) -> torch.Tensor:
    """NumPy draws the mask several times as fast. Its seed comes from torch's generator."""
    count = values.numel()
    if count < _FEWEST_ELEMENTS or not 0 < rate < 1 or not _is_plain(values):
        return torch.nn.functional.dropout(values, rate)
    seed = int(torch.randint(2**62, (), device="cpu"))
    bits = np.random.SFC64(seed).random_raw((count + 1) // 2).view(np.uint32)[:count]
    kept = torch.from_numpy((bits >= int(rate * 2**32)).view(np.uint8)).view(values.shape)
    return values * kept.float().div_(1 - rate)


class _TokenLosses(torch.autograd.Function):
    """Cross-entropy whose backward pass makes one tensor of the logits' size, and not two."""

    twice_differentiable = True

    @staticmethod
    def forward(ctx: Any, logits: Any, targets: Any) -> tuple[torch.Tensor, torch.Tensor]:
        # An output too, so that a second derivative can pass through it.
        log_probabilities = logits.log_softmax(-1)
        ctx.save_for_backward(log_probabilities, targets)
        ctx.set_materialize_grads(False)
        return -log_probabilities.gather(1, targets[:, None])[:, 0], log_probabilities

    @staticmethod
    def backward(ctx: Any, upstream: Any, through: Any) -> tuple[torch.Tensor, None]:
        log_probabilities, targets = ctx.saved_tensors
        weight = log_probabilities.new_zeros(len(targets)) if upstream is None else upstream
        scale = (weight if through is None else weight - through.sum(-1))[:, None]
        chances = log_probabilities.exp()
        gradient = chances * scale if torch.is_grad_enabled() else chances.mul_(scale)
        gradient.scatter_add_(1, targets[:, None], -weight[:, None])
        return (gradient if through is None else gradient.add_(through)), None


def token_losses(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    if logits.numel() < _FEWEST_ELEMENTS or not _is_plain(logits):
        return torch.nn.functional.cross_entropy(logits, targets, reduction="none")
    losses: torch.Tensor = _TokenLosses.apply(logits, targets)[0]
    return losses
