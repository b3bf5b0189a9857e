"""`fw estimate`: the memory that each stage needs, from a dry run on tensors without values."""

from fw.experiment.check.estimate.advice import describe
from fw.experiment.check.estimate.stages import Estimate, estimate

__all__ = ["Estimate", "describe", "estimate"]
