"""Training contenders: the same batches, fp32, dropout on, fused AdamW, clipping at 1."""

import json
import os
import time
from pathlib import Path
from typing import Any

import torch

from tools.bench.limit import forward_flops
from tools.bench.workload import Workload, peak_gib

RATE, WEIGHT_DECAY = 3e-4, 0.01
RANK, ALPHA = 8, 16


def _targets(work: Workload) -> list[str]:
    llama = ["q_proj", "k_proj", "v_proj", "o_proj"]
    return llama if "SmolLM" in work.model else ["attn.c_attn", "attn.c_proj"]


def with_fw(
    work: Workload,
    folder: Path,
    lora: bool = False,
    parallel: str = "ddp",
    count_save: bool = True,
    onednn: bool = True,
) -> dict[str, float]:
    """An ordinary run, from its config to its final checkpoint."""
    import fw

    peaks = []
    torch.backends.mkldnn.enabled = onednn  # type: ignore[assignment]

    @fw.register("logger", "peak_memory")
    class PeakMemory:
        def __init__(self, run: fw.Run) -> None: ...

        def log(self, record: object) -> None:
            peaks.append(peak_gib(work.device))

        def close(self, status: str) -> None: ...

    table = folder / f"rows-{os.getpid()}.json"
    table.write_text(json.dumps(work.rows()), encoding="utf-8")
    adapter = {"name": "lora", "rank": RANK, "alpha": ALPHA, "targets": _targets(work)}
    config = {
        "device": work.device,
        "precision": "fp32",
        "parallel": parallel,
        "loggers": [] if count_save else ["peak_memory"],
        "model": {
            "name": "causal_lm",
            "pretrained": work.model,
            "adapter": adapter if lora else None,
        },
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
    run = fw.Experiment(config).train(folder)
    records, peak = run.metrics, peaks[-1] if peaks else peak_gib(work.device)
    return {
        "seconds": work.seconds_a_step([record["elapsed"] for record in records]),
        "result": sum(record["train/loss"] for record in records) / len(records),
        "gib": peak,
        # A backward pass has two products for each forward one, or one for a frozen weight.
        "flops": (2 if lora else 3) * forward_flops(work, run),
    }


def with_transformers(
    work: Workload, folder: Path, lora: bool = False, form: str = "padded"
) -> dict[str, float]:
    """`Trainer` on batches that are "padded" or "flattened", or else "trl" with its defaults."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(work.model)
    tokenizer.pad_token = tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(work.model, dtype="float32")
    model.config.use_cache = False  # with a cache, flattened examples would see each other
    if lora:
        import peft

        config = peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=RANK,
            lora_alpha=ALPHA,
            target_modules=_targets(work),
            fan_in_fan_out=model.config.model_type == "gpt2",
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

    settings = dict(  # noqa: C408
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
        bf16=False,
        gradient_checkpointing=False,
    )
    if form == "trl":
        import datasets
        import trl

        trainer = trl.SFTTrainer(
            model,
            trl.SFTConfig(**settings),
            train_dataset=datasets.Dataset.from_list(examples),
            processing_class=tokenizer,
            callbacks=[Clock()],
        )
    else:
        padding = transformers.DataCollatorForSeq2Seq(tokenizer)
        collator = padding if form == "padded" else transformers.DataCollatorWithFlattening()
        arguments = transformers.TrainingArguments(**settings)
        trainer = transformers.Trainer(model, arguments, collator, examples, callbacks=[Clock()])
    loss = trainer.train().training_loss
    return {"seconds": work.seconds_a_step(step_ends), "result": loss}
