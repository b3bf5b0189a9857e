"""What each hand-written CPU kernel gains: the same step with it and without it, in turn."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from statistics import median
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


def _torch_attention(module: Any, query: Any, key: Any, value: Any, options: Any) -> Any:
    return packing.sdpa_attention_forward(module, query, key, value, None, **options)[0]


_Switch = Callable[[], AbstractContextManager[Any]]

_WITHOUT: dict[str, _Switch] = {
    "Matrix products through oneDNN": lambda: replaced(
        cpu_kernels, "prefers_onednn", lambda: False
    ),
    "Dropout masks from NumPy": lambda: replaced(cpu_kernels, "dropout", functional.dropout),
    "Cross-entropy with one copy": lambda: replaced(cpu_kernels, "token_losses", _torch_losses),
    "Sparse gradient of a tied lookup": lambda: replaced(layers, "ending_in_head", nullcontext),
    "Attention with dropout": lambda: replaced(packing, "_causal", _torch_attention),
    "Attention for each example alone": lambda: replaced(packing, "_LONG", sys.maxsize),
}


def _step(work: Workload, adapter: str | None) -> Callable[[], float]:
    """Takes a training step on one fixed batch, and gives its seconds."""
    model = fw.build("model", {"name": "causal_lm", "pretrained": work.model, "adapter": adapter})
    trainable = set(model.default_trainable())
    for name, parameter in model.train().named_parameters():
        parameter.requires_grad_(name in trainable)
    optimizer = fw.build("optimizer", "adamw", [p for p in model.parameters() if p.requires_grad])
    rows = work.rows()[: work.batch_size]
    batch = fw.Batch(model.text.encode([r["prompt"] for r in rows], [r["target"] for r in rows]))

    def step() -> float:
        began = time.perf_counter()
        batch.token_losses(model(batch)).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        return time.perf_counter() - began

    return step


def _gains(step: Callable[[], float], repeats: int) -> dict[str, float]:
    """Each step without a kernel is set against the mean of the whole steps on either side."""
    gains: dict[str, list[float]] = {name: [] for name in _WITHOUT}
    step()
    before = step()
    for _ in range(repeats):
        for name, switched_off in _WITHOUT.items():
            with switched_off():
                without = step()
            after = step()
            gains[name].append(2 * without / (before + after) - 1)
            before = after
    return {name: median(values) for name, values in gains.items()}


def gains(work: Workload, folder: Path, repeats: int) -> Iterator[str]:
    cases = {
        "Whole network, 16 rows": (work, None),
        "Whole network, 2 rows": (attrs.evolve(work, batch_size=2), None),
        "LoRA, 4 long rows": (attrs.evolve(work, batch_size=4, long_rows=True), "lora"),
    }
    # oneDNN is forced on, so that it is measured on any processor.
    with replaced(cpu_kernels, "prefers_onednn", lambda: True):
        columns = [_gains(_step(*case), repeats) for case in cases.values()]
    yield f"| Kernel | {' | '.join(cases)} |"
    yield "|---" * (1 + len(cases)) + "|"
    for name in _WITHOUT:
        yield f"| {name} | {' | '.join(f'{column[name]:+.1%}' for column in columns)} |"
