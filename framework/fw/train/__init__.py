"""Experiments, their stages, and the trainer."""

from fw.train import stages, supervised  # noqa: F401 (registers their components)
from fw.train.experiment import Experiment
from fw.train.exports import export
from fw.train.meta import MetaTrainer
from fw.train.prompting import generate
from fw.train.rescoring import evaluate
from fw.train.stages.generate import Generated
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
