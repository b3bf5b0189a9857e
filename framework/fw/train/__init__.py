"""The trainer, its loop and engines, the supervised algorithm, and objectives."""

from fw._moved import forwarding
from fw.train import objectives, supervised  # noqa: F401 (registers their components)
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

# Released from this package. Most of them import it, so they cannot be imported here.
__getattr__ = forwarding(
    __name__,
    {
        "Experiment": "fw.experiment",
        "Generated": "fw.stages",
        "MetaTrainer": "fw.meta",
        "evaluate": "fw.api",
        "export": "fw.api",
        "generate": "fw.api",
    },
)
