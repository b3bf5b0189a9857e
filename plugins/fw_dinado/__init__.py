"""DiNADO (Lu et al., 2024): steering a language model with a yes/no oracle."""

from fw_dinado import (  # noqa: F401 (registers their components)
    commongen,
    evaluator,
    labelling,
    objective,
    oracles,
    reward,
    words,
)
from fw_dinado.judging import Oracle

__all__ = ["Oracle"]
