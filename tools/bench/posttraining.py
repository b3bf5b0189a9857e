"""DPO and GRPO with LoRA on GSM8K, with fw and with TRL's trainers."""

import json
from pathlib import Path
from typing import Any

import fw
from fw.data import read_rows
from tools.bench import loops, trl_peer
from tools.bench.workload import Workload, public_file

_GROUP_SIZE = 8


def _rows(work: Workload, worked_examples: int) -> list[dict[str, str]]:
    """Each question, with its own solution as chosen and a model's wrong one as rejected."""
    rows = [row.cells for row in read_rows(public_file("gsm8k", "solutions"))]
    shots = "".join(
        f"Question: {row['question']}\nAnswer: {row['ground_truth']}\n\n"
        for row in rows[2 : 2 + worked_examples]
    )
    wrong = [row for row in rows[4:] if not row["6b_finetuning"]["is_correct"]]
    return [
        {
            "prompt": f"{shots}Question: {row['question']}\nAnswer:",
            "chosen": f" {row['ground_truth']}",
            "rejected": f" {row['6b_finetuning']['solution']}",
        }
        for row in wrong[: work.steps * work.batch_size]
    ]


def with_fw(work: Workload, folder: Path, method: str, worked_examples: int) -> dict[str, float]:
    file = folder / "rows.jsonl"
    file.write_text("".join(f"{json.dumps(row)}\n" for row in _rows(work, worked_examples)))
    if method == "dpo":
        data, trainer = {"name": "preferences"}, loops.trainer(work, objective="dpo")
    else:
        decoder = {"min_new_tokens": work.new_tokens, "max_new_tokens": work.new_tokens}
        grpo = {"name": "grpo", "reward": "length", "group_size": _GROUP_SIZE, "decoder": decoder}
        data, trainer = {"name": "table", "prompt": "{prompt}"}, loops.trainer(work, algorithm=grpo)
    config = trl_peer.fw_experiment(work, data | {"path": str(file)}, trainer)
    run = fw.Experiment(config).train(folder)
    return loops.figures(work, run, "train/loss" if method == "dpo" else "train/length")


def with_trl(work: Workload, folder: Path, method: str, worked_examples: int) -> dict[str, float]:
    import datasets
    import trl

    step_ends: list[float] = []
    shared, settings = trl_peer.trainer_arguments(work, step_ends), trl_peer.settings(work, folder)
    shared["train_dataset"] = datasets.Dataset.from_list(_rows(work, worked_examples))
    if method == "dpo":
        settings |= {"per_device_train_batch_size": work.batch_size, "max_length": None}
        arguments = trl.DPOConfig(**settings, train_sampling_strategy="sequential")
        result = trl.DPOTrainer(**shared, args=arguments).train().training_loss
    else:
        lengths: list[int] = []

        def words(completions: list[str], completion_ids: list[list[int]], **_: Any) -> list[int]:
            lengths.extend(map(len, completion_ids))
            return [len(text.split()) for text in completions]

        arguments = trl.GRPOConfig(
            **settings,
            per_device_train_batch_size=work.batch_size * _GROUP_SIZE,
            num_generations=_GROUP_SIZE,
            max_completion_length=work.new_tokens,
            generation_kwargs={"min_new_tokens": work.new_tokens},
            shuffle_dataset=False,
        )
        trl.GRPOTrainer(**shared, reward_funcs=words, args=arguments).train()
        result = sum(lengths) / len(lengths)
    return {"seconds": work.seconds_a_step(step_ends), "result": result}
