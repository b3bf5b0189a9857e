"""A step on one speaker's turns in a dialogue: all in one sequence, or one padded row for each."""

import json
from pathlib import Path
from typing import Any

import torch

import fw
from fw_persona.formatter import CONTROL_TOKENS
from tools.bench import loops
from tools.bench.workload import Workload, public_file


def _config(work: Workload, folder: Path, fast_path: bool) -> dict[str, Any]:
    if work.real_data:
        path = public_file("personachat", "train")
    else:
        texts = [row["target"].strip() for row in work.rows()][:6]
        roles = ["system", *["user", "assistant"] * 3]
        messages = [
            {"role": r, "content": t} for r, t in zip(roles, texts[:1] + texts, strict=True)
        ]
        path = folder / "dialogues.json"
        path.write_text(json.dumps([{"messages": messages}] * work.steps), encoding="utf-8")
    return {
        "device": work.device,
        "precision": "fp32",
        "model": {"name": "causal_lm", "pretrained": work.model, "fast_path": fast_path},
        "data": {"train": {"name": "dialogues", "path": path, "limit": work.steps}},
        "stages": [{"id": "tokens", "name": "add_tokens", "tokens": list(CONTROL_TOKENS)}],
    }


def with_fw(work: Workload, folder: Path) -> dict[str, float]:
    config = _config(work, folder, fast_path=True)
    objective = {"name": "likelihood", "per": "example"}
    config["stages"].append(loops.trainer(work, batch_size=1, objective=objective))
    return loops.figures(work, fw.Experiment(config).train(folder))


def turn_by_turn(work: Workload, folder: Path) -> dict[str, float]:
    """The same network, called as `transformers` has it."""
    config = _config(work, folder, fast_path=False)
    model: Any = fw.Experiment(config).train(folder).load_model()
    model.to(work.device).train().requires_grad_()
    dialogues = fw.build("dataset", config["data"]["train"]).examples(model)

    def loss(dialogue: fw.Example) -> torch.Tensor:
        turns = [(each.prompt, each.target) for each in model.text.turns(dialogue)]
        inputs, labels = loops.padded(turns, work.device)
        logits = model.network(**inputs).logits.flatten(0, 1)
        losses = torch.nn.functional.cross_entropy(logits, labels.flatten(), reduction="none")
        return (losses.view_as(labels).sum(1) / (labels >= 0).sum(1)).mean()

    return loops.bare_loop(work, model.parameters(), dialogues, loss)
