"""An experiment as a whole: planning it, the dry run, resuming, and running its stages."""

from fw.experiment.experiment import Experiment

__all__ = ["Experiment"]
