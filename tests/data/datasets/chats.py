"""Tiny real models with the chat templates of real families."""

import json
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import fw
from fw.core.runs.stored_models import build_model
from tests.support.helpers import LLAMA

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "description": "Gives it.",
            "parameters": {
                "type": "object",
                "properties": {"city": {"type": "string", "description": "Its name."}},
                "required": ["city"],
            },
        },
    }
]
CALL = {
    "id": "call00001",
    "type": "function",
    "function": {"name": "weather", "arguments": {"city": "Oslo"}},
}
WITH_TOOLS = [
    {"role": "user", "content": "And Oslo?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "Rain", "tool_call_id": "call00001", "name": "weather"},
    {"role": "assistant", "content": "It rains."},
]


def said(*texts, system=None):
    first = [{"role": "system", "content": system}] if system else []
    return first + [
        {"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)
    ]


def template_file(family):
    if not (trl := find_spec("trl")):
        pytest.skip("needs trl, for its templates")
    return str(Path(trl.origin).with_name("chat_templates") / f"{family}.jinja")


def chat_config(family="smollm2", **more):
    config = LLAMA | {"max_position_embeddings": 4096}
    return {"name": "causal_lm", "config": config, "chat_template": template_file(family), **more}


def chat_model(family="smollm2", **more):
    torch.manual_seed(0)
    return build_model(fw.Lazy("model", chat_config(family, **more)))


def write(rows, name="chat.jsonl"):
    lines = (json.dumps({"messages": row} if isinstance(row, list) else row) for row in rows)
    Path(name).write_text("".join(f"{line}\n" for line in lines))
    return name


def read(rows, model, **options):
    return fw.build("dataset", {"name": "chat", "path": write(rows), **options}).examples(model)


def experiment(**train):
    rows = [said(f"q{n}", f"a{n}", "and?", "yes", system="Be brief.") for n in range(7)]
    data = {"name": "chat", "path": write(rows)}
    return {
        "device": "cpu",
        "model": chat_config(),
        "data": {"train": data, "val": data | {"limit": 2}},
        "train": {"max_steps": 3, "batch_size": 4, "optimizer": {"lr": 1e-2}, **train},
    }
