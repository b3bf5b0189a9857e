"""Experiments, their stages, and the trainer."""

from fw.train import supervised  # noqa: F401 (registers its components)
from fw.train.experiment import Experiment
from fw.train.saved_runs import evaluate, export
from fw.train.trainer import Trainer
from fw.train.training import Training

__all__ = ["Experiment", "Trainer", "Training", "evaluate", "export"]
