"""What the methods' contenders share: the same optimizer, in fw's trainer and in a bare loop."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch

import fw
from fw.core import pad_rows
from tools.bench.training import RATE, WEIGHT_DECAY
from tools.bench.workload import Workload

Step = TypeVar("Step")


def trainer(work: Workload, **settings: Any) -> dict[str, Any]:
    return {
        "max_steps": work.steps,
        "batch_size": work.batch_size,
        "data_scheduler": "sequential",
        "optimizer": {"name": "adamw", "lr": RATE, "weight_decay": WEIGHT_DECAY},
        "clip_grad": 1.0,
        "report_every_n": 1,
    } | settings


def figures(work: Workload, run: fw.Run, loss: str = "train/loss") -> dict[str, float]:
    records = [record for record in run.metrics if loss in record]
    return {
        "seconds": work.seconds_a_step([record["elapsed"] for record in records]),
        "result": sum(record[loss] for record in records) / len(records),
    }


def bare_loop(
    work: Workload,
    parameters: Iterable[torch.nn.Parameter],
    steps: Sequence[Step],
    loss_of: Callable[[Step], torch.Tensor],
    rate: float = RATE,
) -> dict[str, float]:
    trained, losses, step_ends = list(parameters), [], []
    optimizer = torch.optim.AdamW(trained, rate, weight_decay=WEIGHT_DECAY, fused=True)
    for step in steps:
        loss = loss_of(step)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        step_ends.append(time.perf_counter())
    return {"seconds": work.seconds_a_step(step_ends), "result": sum(losses) / len(losses)}


def in_steps(items: Sequence[Step], size: int) -> list[Sequence[Step]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def padded(
    pairs: Sequence[tuple[Sequence[int], Sequence[int]]], device: str
) -> tuple[dict[str, Any], torch.Tensor]:
    """A network's arguments and labels, from what each row reads and what is scored in it."""
    place = torch.device(device)
    ids, mask = pad_rows([[*read, *scored][:-1] for read, scored in pairs], place)
    labels, _ = pad_rows([[-100] * (len(read) - 1) + [*scored] for read, scored in pairs], place)
    inputs = {"input_ids": ids, "attention_mask": mask, "use_cache": False}
    return inputs, labels.masked_fill(mask == 0, -100)
