"""The trainer: its set-up, its loop, and what an algorithm is given."""

import importlib
from typing import Any

from fw.train import supervised  # noqa: F401 (registers its component)
from fw.train.trainer import Trainer
from fw.train.training import Training

__all__ = [
    "Experiment",
    "Generated",
    "MetaTrainer",
    "Trainer",
    "Training",
    "evaluate",
    "export",
    "generate",
]


def __getattr__(name: str) -> Any:
    """The manual shows the other names here too. Their packages import this one."""
    if name not in __all__:
        raise AttributeError(f"module 'fw.train' has no attribute {name!r}")
    package = {"Generated": "fw.stages", "MetaTrainer": "fw.meta"}.get(name, "fw")
    return getattr(importlib.import_module(package), name)
