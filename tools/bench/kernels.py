"""What each hand-written CPU kernel gains: the same step with it and without it, in turn."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from statistics import quantiles
from typing import Any

import attrs
import torch
from torch.nn import functional

import fw
from fw.core.runtime import cpu_kernels
from fw.models.fast import layers, packing
from tools.bench.workload import Workload
from tools.patching import replaced


def _torch_losses(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return functional.cross_entropy(logits, targets, reduction="none")


def _plain_output(rows: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return cpu_kernels.linear(rows, weight.T)


def _torch_attention(module: Any, query: Any, key: Any, value: Any, options: Any) -> Any:
    return packing.sdpa_attention_forward(module, query, key, value, None, **options)[0]


@attrs.frozen
class _Case:
    """A kernel, and a fresh GPT-2 on which its part of the work is large."""

    switched_off: Callable[[], AbstractContextManager[Any]]
    depth: int
    width: int
    rows: int
    long_rows: bool = False


_CASES = {
    "Dropout masks from NumPy": _Case(
        lambda: replaced(cpu_kernels, "dropout", functional.dropout), 4, 128, 2, long_rows=True
    ),
    "Attention with those masks": _Case(
        lambda: replaced(packing, "_causal", _torch_attention), 4, 128, 2, long_rows=True
    ),
    "Attention for each example alone": _Case(
        lambda: replaced(packing, "_LONG", sys.maxsize), 4, 128, 4, long_rows=True
    ),
    "Cross-entropy with one copy of the logits": _Case(
        lambda: replaced(cpu_kernels, "token_losses", _torch_losses), 2, 64, 16
    ),
    "Sparse gradient of a tied embedding": _Case(
        lambda: replaced(layers, "ending_in_head", nullcontext), 2, 768, 2
    ),
    "That gradient added without a copy": _Case(
        lambda: replaced(cpu_kernels, "tied_output", _plain_output), 2, 768, 2
    ),
}
if cpu_kernels.prefers_onednn():
    _CASES["Matrix products through oneDNN"] = _Case(
        lambda: replaced(cpu_kernels, "prefers_onednn", lambda: False), 2, 768, 16
    )

_ROUNDS_A_REPEAT = 3


def _step(work: Workload, case: _Case) -> Callable[[], float]:
    """Takes a training step on one fixed batch, and gives its seconds."""
    shape = {"n_layer": case.depth, "n_embd": case.width, "n_head": case.width // 32}
    config = {"name": "causal_lm", "config": {"model_type": "gpt2", **shape}}
    model = fw.build("model", config | {"tokenizer": work.model}).train()
    optimizer = fw.build("optimizer", "adamw", model.parameters())
    rows = attrs.evolve(work, batch_size=case.rows, long_rows=case.long_rows).rows()[: case.rows]
    batch = fw.Batch(model.text.encode([r["prompt"] for r in rows], [r["target"] for r in rows]))

    def step() -> float:
        began = time.perf_counter()
        batch.token_losses(model(batch)).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        return time.perf_counter() - began

    return step


def _gains(step: Callable[[], float], case: _Case, rounds: int) -> list[float]:
    """Each step without the kernel is set against the mean of the two steps around it."""
    step()
    gains, before = [], step()
    for _ in range(rounds):
        with case.switched_off():
            without = step()
        after = step()
        gains.append(2 * without / (before + after) - 1)
        before = after
    return gains


def gains(work: Workload, folder: Path, repeats: int) -> Iterator[str]:
    yield "| Kernel | Layers | Width | Rows | Gain (quartiles) |"
    yield "|---|---|---|---|---|"
    for name, case in _CASES.items():
        low, middle, high = quantiles(_gains(_step(work, case), case, _ROUNDS_A_REPEAT * repeats))
        rows = f"{case.rows} long" if case.long_rows else str(case.rows)
        gain = f"{middle:.1%} ({low:.1%} to {high:.1%})"
        yield f"| {name} | {case.depth} | {case.width} | {rows} | {gain} |"
