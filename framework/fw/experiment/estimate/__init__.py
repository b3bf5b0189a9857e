"""`fw estimate`: the memory that each stage needs, from a dry run on tensors without values."""

from fw.experiment.estimate.advice import describe
from fw.experiment.estimate.stages import Estimate, estimate

__all__ = ["Estimate", "describe", "estimate"]
