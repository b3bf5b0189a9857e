"""Optimizers, learning-rate schedules, and the `Updater` that drives them."""

from fw.optim import optimizers, schedules  # noqa: F401 (registers their components)
from fw.optim.updater import ParamGroup, Updater, UpdateRule

__all__ = ["ParamGroup", "UpdateRule", "Updater"]
