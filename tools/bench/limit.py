"""The machine's limit: the useful matrix FLOPs, over the rate of its best matrix product."""

import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import attrs
import torch

from fw.core import Runtime
from fw.models.adapters import sites
from fw.models.layouts import cpu_kernels
from tools.bench.workload import Workload


def seconds_a_flop(work: Workload, folder: Path) -> dict[str, float]:
    """Of a feed-forward layer's shape, under torch's own kernel or ours, whichever is faster."""
    device = Runtime.start(work.device, "fp32").device
    rows, matrix = torch.randn(2048, 768, device=device), torch.randn(3072, 768, device=device).T

    def timed(product: Any) -> float:
        began = time.perf_counter()
        for _ in range(20):
            result = product(rows, matrix)
        float(result[0, 0])  # waits for a GPU
        return (time.perf_counter() - began) / 20

    seconds = min(timed(product) for product in (torch.mm, cpu_kernels.linear) * 2)
    return {"seconds": seconds / (2 * len(rows) * matrix.numel())}


@attrs.frozen
class Flops:
    """A forward pass over real tokens alone, with logits only where they are scored."""

    token: int
    logit: int
    pair: int
    """For a token's attention to one token."""

    @classmethod
    def of(cls, model: Any) -> "Flops":
        network, config = model.network, model.network.config
        layers = sites.linear_layers(network).values()
        return cls(
            2 * sum(layer.get_parameter("weight").numel() for layer in layers),
            2 * network.get_output_embeddings().weight.numel(),
            4 * config.hidden_size * config.num_hidden_layers,
        )

    def forward(self, read: int, scored: int, cached: int = 0) -> float:
        pairs = read * cached + read * (read + 1) / 2
        return read * self.token + scored * self.logit + pairs * self.pair

    def over(self, examples: Iterable[Any]) -> float:
        return sum(self.forward(len(each) - 1, len(each.target)) for each in examples)


def forward_flops(work: Workload, run: Any, part: slice = slice(None)) -> float:
    """For that `part` of a timed step's batch, on average."""
    model, size = run.load_model(), work.batch_size
    rows = work.rows()
    examples = model.text.encode([row["prompt"] for row in rows], [row["target"] for row in rows])
    steps = range(work.untimed_steps, work.steps)
    batches = (examples[step * size : (step + 1) * size][part] for step in steps)
    return sum(map(Flops.of(model).over, batches)) / work.timed_steps
