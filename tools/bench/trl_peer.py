"""What the cases against TRL's trainers share: one LoRA, one optimizer and a clock."""

import time
from pathlib import Path
from typing import Any

from tools.bench.training import ALPHA, RANK, RATE, WEIGHT_DECAY
from tools.bench.workload import Workload

_TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj"]


def fw_experiment(work: Workload, data: dict[str, Any], trainer: dict[str, Any]) -> dict[str, Any]:
    adapter = {"name": "lora", "rank": RANK, "alpha": ALPHA, "targets": _TARGETS}
    return {
        "device": work.device,
        "precision": "fp32",
        "model": {"name": "causal_lm", "pretrained": work.model, "adapter": adapter},
        "data": {"train": data},
        "train": trainer,
    }


def trainer_arguments(work: Workload, step_ends: list[float]) -> dict[str, Any]:
    """The trainer adds the time at which each step ends to `step_ends`."""
    import peft
    import transformers

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            step_ends.append(time.perf_counter())

    tokenizer = transformers.AutoTokenizer.from_pretrained(work.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return {
        "model": transformers.AutoModelForCausalLM.from_pretrained(work.model, dtype="float32"),
        "processing_class": tokenizer,
        "peft_config": peft.LoraConfig(
            task_type="CAUSAL_LM", r=RANK, lora_alpha=ALPHA, target_modules=_TARGETS
        ),
        "callbacks": [Clock()],
    }


def settings(work: Workload, folder: Path) -> dict[str, Any]:
    """TRL keeps its other defaults."""
    return {
        "output_dir": folder,
        "max_steps": work.steps,
        "optim": "adamw_torch_fused",
        "learning_rate": RATE,
        "weight_decay": WEIGHT_DECAY,
        "lr_scheduler_type": "constant",
        "save_strategy": "no",
        "report_to": "none",
        "use_cpu": work.device == "cpu",
        "bf16": False,
        "gradient_checkpointing": False,
    }
