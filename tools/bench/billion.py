"""LoRA on a random Llama of a billion parameters: the peak memory of each process."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from fw.models.backbone.loading import byte_tokenizer
from tools.bench.workload import Workload

TINYLLAMA = {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 22,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "vocab_size": 32000,
}
_PEAK_PLUGIN = """
import atexit, os, pathlib, re, torch

@atexit.register
def write():
    peak = 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
    if torch.cuda.is_initialized():
        peak = torch.cuda.max_memory_allocated()
    if "LOCAL_RANK" in os.environ or os.environ["RANKS"] == "1":
        pathlib.Path(f"peak-{os.environ.get('LOCAL_RANK', 0)}").write_text(str(peak))
"""


def _save_model(folder: Path) -> int:
    settings = transformers.LlamaConfig(**TINYLLAMA, bos_token_id=256, eos_token_id=256)
    network = transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.bfloat16)
    network.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return int(network.num_parameters())


def _run(folder: Path, ranks: int, *words: str) -> str:
    command = [sys.executable, "-m", "fw", *words, "--plugin", "peak.py"]
    subprocess.run(command, cwd=folder, env=os.environ | {"RANKS": str(ranks)}, check=True)
    peaks = (int((folder / f"peak-{rank}").read_text()) / 1e9 for rank in range(ranks))
    return f"{' and '.join(f'{peak:.2f}' for peak in peaks)} GB"


def billion(work: Workload, folder: Path, repeats: int) -> Iterator[str]:
    parameters = _save_model(folder / "base")
    (folder / "peak.py").write_text(_PEAK_PLUGIN, encoding="utf-8")
    (folder / "rows.json").write_text(json.dumps(work.rows()[:8]), encoding="utf-8")
    table: dict[str, Any] = {
        "name": "table",
        "path": "rows.json",
        "prompt": "{prompt}",
        "target": "{target}",
    }
    table |= {"max_length": 32}
    config = {
        "device": work.device,
        "model": {"name": "causal_lm", "pretrained": "./base", "adapter": "lora", "dtype": "bf16"},
        "data": {"train": table, "val": table | {"limit": 2}},
        "train": {"max_steps": 2, "batch_size": 2},
    }
    (folder / "lora.jsonnet").write_text(json.dumps(config), encoding="utf-8")
    yield f"{parameters:,} parameters, or {2 * parameters / 1e9:.2f} GB in bf16.\n"
    yield "| Ranks | Two steps | Resuming for two more | Export |\n|---|---|---|---|"
    for ranks, parallel in [(1, "ddp"), (2, "ddp"), (2, "fsdp")]:
        if work.device == "cuda" and torch.cuda.device_count() < ranks:
            continue
        name = f"{parallel}-{ranks}"
        train = ["train", "--config", "lora.jsonnet", "--logdir", "runs", "--name", name]
        train += ["--nproc", str(ranks), "--set", f"parallel={parallel}"]
        cells = [
            _run(folder, ranks, *train),
            _run(folder, ranks, *train, "--set", "train.max_steps=4"),
            _run(folder, 1, "export", f"runs/{name}", "--out", "merged"),
        ]
        shutil.rmtree(folder / "merged")
        yield f"| {ranks if ranks == 1 else f'{ranks}, {parallel}'} | {' | '.join(cells)} |"
