"""A step of continual learning, on one task with Houlsby adapters: both losses, and an update."""

import json
import time
from pathlib import Path
from typing import Any

import torch

from tools.bench.training import RATE, WEIGHT_DECAY
from tools.bench.workload import Workload

GENERATOR_WEIGHT, ANSWER_WEIGHT = 0.25, 5.0
BATCH_SIZE = 4
"""As published. A step takes that many of the workload's rows."""


def _rows(work: Workload) -> list[dict[str, str]]:
    return work.rows()[: work.steps * BATCH_SIZE]


def _config(work: Workload, folder: Path, fast_path: bool) -> dict[str, Any]:
    table = folder / "rows.json"
    table.write_text(json.dumps(_rows(work)), encoding="utf-8")
    data = {"name": "table", "path": table, "prompt": "{prompt}", "target": "{target}"}
    model = {"name": "continual_lm", "pretrained": work.model, "token_center": "mean"}
    return {
        "device": work.device,
        "precision": "fp32",
        "model": model | {"fast_path": fast_path},
        "data": {"train": {"name": "task", "task": "first", "data": data}},
        "stages": [{"id": "begin", "name": "begin_task", "data": "train", "adapter": "houlsby"}],
    }


def with_fw(work: Workload, folder: Path) -> dict[str, float]:
    import fw

    config = _config(work, folder, fast_path=True)
    config["stages"].append(
        {
            "name": "task_trainer",
            "max_steps": work.steps,
            "batch_size": BATCH_SIZE,
            "data_scheduler": "sequential",
            "optimizer": {"name": "adamw", "lr": RATE, "weight_decay": WEIGHT_DECAY},
            "clip_grad": 1.0,
            "report_every_n": 1,
        }
    )
    records = fw.Experiment(config).train(folder).metrics
    return {
        "seconds": work.seconds_a_step([record["elapsed"] for record in records]),
        "result": sum(record["train/loss"] for record in records) / len(records),
    }


def with_two_passes(work: Workload, folder: Path) -> dict[str, float]:
    """The same network and adapters, frozen alike, called as `transformers` has it."""
    import fw

    model: Any = fw.Experiment(_config(work, folder, fast_path=False)).train(folder).load_model()
    model.to(work.device).train().requires_grad_(False).adapters.use("task_first")
    trained = [parameter.requires_grad_() for parameter in model.adapters.parameters()]
    optimizer = torch.optim.AdamW(trained, RATE, weight_decay=WEIGHT_DECAY, fused=True)
    rows, first = _rows(work), model.generator_prompt("first")
    examples = model.text.encode([row["prompt"] for row in rows], [row["target"] for row in rows])

    def cross_entropy(pairs: list[tuple[tuple[int, ...], tuple[int, ...]]]) -> torch.Tensor:
        batch = fw.Batch([], torch.device(work.device))
        ids, mask = batch.padded([(read + scored)[:-1] for read, scored in pairs])
        labels, _ = batch.padded([(-100,) * (len(read) - 1) + scored for read, scored in pairs])
        logits = model.network(input_ids=ids, attention_mask=mask, use_cache=False).logits
        weights = logits.new_ones(logits.shape[-1])
        weights[model.text.token("[ANS]")] = ANSWER_WEIGHT
        targets = labels.masked_fill(mask == 0, -100).flatten()
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets, weights)

    losses, step_ends = [], []
    for start in range(0, len(examples), BATCH_SIZE):
        own = examples[start : start + BATCH_SIZE]
        loss = cross_entropy([(each.prompt, each.target) for each in own])
        loss = loss + GENERATOR_WEIGHT * cross_entropy([(first, e.prompt + e.target) for e in own])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        step_ends.append(time.perf_counter())
    return {"seconds": work.seconds_a_step(step_ends), "result": sum(losses) / len(losses)}
