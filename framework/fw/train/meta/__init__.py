"""Meta-learning: its trainer, algorithm, learners and domain episodes."""

from fw.train.meta import domains, inner_optimizers, maml, reptile  # noqa: F401 (registers them)
from fw.train.meta.trainer import MetaTrainer

__all__ = ["MetaTrainer"]
