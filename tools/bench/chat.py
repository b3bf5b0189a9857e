"""LoRA on conversations, with fw and with TRL's `SFTTrainer`, on the same tokens and batches."""

import time
from pathlib import Path
from typing import Any

import fw
import fw.models
from tools.bench.training import ALPHA, RANK, RATE, WEIGHT_DECAY
from tools.bench.workload import Workload, public_file

_TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj"]


def _data(work: Workload) -> dict[str, Any]:
    path = str(public_file("llama_factory", "alpaca"))
    return {"name": "chat", "path": path, "shuffle_seed": 0, "limit": work.steps * work.batch_size}


def with_fw(work: Workload, folder: Path) -> dict[str, float]:
    adapter = {"name": "lora", "rank": RANK, "alpha": ALPHA, "targets": _TARGETS}
    config = {
        "device": work.device,
        "precision": "fp32",
        "model": {"name": "causal_lm", "pretrained": work.model, "adapter": adapter},
        "data": {"train": _data(work)},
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
    }


def with_trl(work: Workload, folder: Path) -> dict[str, float]:
    """With its defaults, but in fp32 and without activation checkpointing."""
    import datasets
    import peft
    import transformers
    import trl

    reader = fw.Model()
    reader.text = text = fw.models.text_format(work.model)
    rows = [
        {
            "input_ids": each.tokens,
            "completion_mask": [0] * len(each.prompt) + [1] * len(each.target),
        }
        for each in fw.build("dataset", _data(work)).examples(reader)
    ]
    step_ends = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            step_ends.append(time.perf_counter())

    settings = trl.SFTConfig(
        output_dir=folder,
        max_steps=work.steps,
        per_device_train_batch_size=work.batch_size,
        train_sampling_strategy="sequential",
        completion_only_loss=True,
        max_length=None,
        optim="adamw_torch_fused",
        learning_rate=RATE,
        weight_decay=WEIGHT_DECAY,
        lr_scheduler_type="constant",
        save_strategy="no",
        report_to="none",
        use_cpu=work.device == "cpu",
        bf16=False,
        gradient_checkpointing=False,
    )
    trainer = trl.SFTTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(work.model, dtype="float32"),
        settings,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=text.tokenizer,
        peft_config=peft.LoraConfig(
            task_type="CAUSAL_LM", r=RANK, lora_alpha=ALPHA, target_modules=_TARGETS
        ),
        callbacks=[Clock()],
    )
    loss = trainer.train().training_loss
    return {"seconds": work.seconds_a_step(step_ends), "result": loss}
