"""LoRA on conversations, with fw and with TRL's `SFTTrainer`, on the same tokens and batches."""

from pathlib import Path
from typing import Any

import fw
import fw.models
from tools.bench import loops, trl_peer
from tools.bench.workload import Workload, public_file


def _data(work: Workload) -> dict[str, Any]:
    path = str(public_file("llama_factory", "alpaca"))
    return {"name": "chat", "path": path, "shuffle_seed": 0, "limit": work.steps * work.batch_size}


def with_fw(work: Workload, folder: Path) -> dict[str, float]:
    config = trl_peer.fw_experiment(work, _data(work), loops.trainer(work))
    return loops.figures(work, fw.Experiment(config).train(folder))


def with_trl(work: Workload, folder: Path) -> dict[str, float]:
    import datasets
    import trl

    reader = fw.Model()
    reader.text = fw.models.text_format(work.model)
    rows = [
        {
            "input_ids": each.tokens,
            "completion_mask": [0] * len(each.prompt) + [1] * len(each.target),
        }
        for each in fw.build("dataset", _data(work)).examples(reader)
    ]
    step_ends: list[float] = []
    settings = trl.SFTConfig(
        **trl_peer.settings(work, folder),
        per_device_train_batch_size=work.batch_size,
        train_sampling_strategy="sequential",
        completion_only_loss=True,
        max_length=None,
    )
    trainer = trl.SFTTrainer(
        **trl_peer.trainer_arguments(work, step_ends),
        args=settings,
        train_dataset=datasets.Dataset.from_list(rows),
    )
    loss = trainer.train().training_loss
    return {"seconds": work.seconds_a_step(step_ends), "result": loss}
