"""A step of continual learning, on one task with Houlsby adapters: both losses, and an update."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

import fw
from tools.bench import loops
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
    config = _config(work, folder, fast_path=True)
    config["stages"].append(loops.trainer(work, name="task_trainer", batch_size=BATCH_SIZE))
    return loops.figures(work, fw.Experiment(config).train(folder))


def with_two_passes(work: Workload, folder: Path) -> dict[str, float]:
    """The same network and adapters, frozen alike, called as `transformers` has it."""
    model: Any = fw.Experiment(_config(work, folder, fast_path=False)).train(folder).load_model()
    model.to(work.device).train().requires_grad_(False).adapters.use("task_first")
    trained = [parameter.requires_grad_() for parameter in model.adapters.parameters()]
    rows, first = _rows(work), model.generator_prompt("first")
    examples = model.text.encode([row["prompt"] for row in rows], [row["target"] for row in rows])

    def cross_entropy(pairs: list[tuple[tuple[int, ...], tuple[int, ...]]]) -> torch.Tensor:
        inputs, labels = loops.padded(pairs, work.device)
        logits = model.network(**inputs).logits
        weights = logits.new_ones(logits.shape[-1])
        weights[model.text.token("[ANS]")] = ANSWER_WEIGHT
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), weights)

    def loss(own: Sequence[fw.Example]) -> torch.Tensor:
        answers = cross_entropy([(each.prompt, each.target) for each in own])
        return answers + GENERATOR_WEIGHT * cross_entropy([(first, each.tokens) for each in own])

    return loops.bare_loop(work, trained, loops.in_steps(examples, BATCH_SIZE), loss)
