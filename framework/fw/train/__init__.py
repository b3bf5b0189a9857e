"""The trainer, its loop and engines, the supervised algorithm, and objectives."""

import importlib
from typing import Any

from fw.train import supervised  # noqa: F401 (registers its components)
from fw.train.algorithm_context import Training
from fw.train.trainer import Trainer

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

_ELSEWHERE = {
    "Experiment": "fw.experiment",
    "Generated": "fw.stages",
    "MetaTrainer": "fw.meta",
    "evaluate": "fw.api",
    "export": "fw.api",
    "generate": "fw.api",
}
"""Released from this package. They are imported on first use, since most of them import it."""


def __getattr__(name: str) -> Any:
    if name in _ELSEWHERE:
        return getattr(importlib.import_module(_ELSEWHERE[name]), name)
    raise AttributeError(f"module 'fw.train' has no attribute {name!r}")
