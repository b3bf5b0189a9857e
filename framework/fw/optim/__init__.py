"""Optimizers, learning-rate schedules, and the `Updater` that drives them."""

from fw.optim import (  # noqa: F401 (registers their components)
    muon,
    optimizers,
    schedules,
    torch_schedules,
)
from fw.optim.groups import ParamGroup, UpdateRule
from fw.optim.updater import Updater

__all__ = ["ParamGroup", "UpdateRule", "Updater"]
