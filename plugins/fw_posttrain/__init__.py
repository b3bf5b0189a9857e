"""Post-training: DPO, reward models, GRPO and distillation."""

from fw_posttrain import pairwise  # noqa: F401 (registers its components)
from fw_posttrain.distill import Distill
from fw_posttrain.dpo import DPO
from fw_posttrain.grpo import GRPO

__all__ = ["DPO", "GRPO", "Distill"]
