"""Training contenders: the same batches, fp32, dropout on, fused AdamW, clipping at 1."""

import json
import os
import time
from pathlib import Path
from typing import Any

from tools.bench.workload import Workload, peak_gib

RATE, WEIGHT_DECAY = 3e-4, 0.01
RANK, ALPHA, TARGETS = 8, 16, ["attn.c_attn", "attn.c_proj"]


def with_fw(
    work: Workload, folder: Path, lora: bool = False, parallel: str = "ddp", count_save: bool = True
) -> dict[str, float]:
    """An ordinary run, from its config to its final checkpoint."""
    import fw

    peaks = []

    @fw.register("logger", "peak_memory")
    class PeakMemory:
        def __init__(self, run: fw.Run) -> None: ...

        def log(self, record: object) -> None:
            peaks.append(peak_gib(work.device))

        def close(self, status: str) -> None: ...

    table = folder / f"rows-{os.getpid()}.json"
    table.write_text(json.dumps(work.rows()), encoding="utf-8")
    adapter = {"name": "lora", "rank": RANK, "alpha": ALPHA, "targets": TARGETS} if lora else None
    config = {
        "device": work.device,
        "precision": "fp32",
        "parallel": parallel,
        "loggers": [] if count_save else ["peak_memory"],
        "model": {"name": "causal_lm", "pretrained": work.model, "adapter": adapter},
        "data": {
            "train": {"name": "table", "path": table, "prompt": "{prompt}", "target": "{target}"}
        },
        "train": {
            "max_steps": work.steps,
            "batch_size": work.batch_size,
            "data_scheduler": "sequential",
            "optimizer": {"name": "adamw", "lr": RATE, "weight_decay": WEIGHT_DECAY},
            "clip_grad": 1.0,
            "report_every_n": 1,
        },
    }
    records = fw.Experiment(config).train(folder).metrics
    return {
        "seconds": work.seconds_a_step([record["elapsed"] for record in records]),
        "result": sum(record["train/loss"] for record in records) / len(records),
        **({"gib": peaks[-1]} if peaks else {}),
    }


def with_transformers(work: Workload, folder: Path, lora: bool = False) -> dict[str, float]:
    """`Trainer` as it comes, with each batch padded to its longest example."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(work.model)
    tokenizer.pad_token = tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(work.model, dtype="float32")
    if lora:
        import peft

        config = peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=RANK,
            lora_alpha=ALPHA,
            target_modules=TARGETS,
            fan_in_fan_out=True,
        )
        model = peft.get_peft_model(model, config)
    examples = []
    for row in work.rows():
        prompt, target = tokenizer([row["prompt"], row["target"]])["input_ids"]
        target = [*target, tokenizer.eos_token_id]
        examples.append({"input_ids": prompt + target, "labels": [-100] * len(prompt) + target})
    step_ends = []

    class Clock(transformers.TrainerCallback):
        def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
            if "loss" in logs:
                step_ends.append(time.perf_counter())

    arguments = transformers.TrainingArguments(
        output_dir=folder,
        max_steps=work.steps,
        per_device_train_batch_size=work.batch_size,
        train_sampling_strategy="sequential",
        optim="adamw_torch_fused",
        learning_rate=RATE,
        weight_decay=WEIGHT_DECAY,
        lr_scheduler_type="constant",
        max_grad_norm=1.0,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        use_cpu=work.device == "cpu",
    )
    collator = transformers.DataCollatorForSeq2Seq(tokenizer)
    trainer = transformers.Trainer(model, arguments, collator, examples, callbacks=[Clock()])
    loss = trainer.train().training_loss
    return {"seconds": work.seconds_a_step(step_ends), "result": loss}
