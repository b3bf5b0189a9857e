"""The built-in stages that do not train."""

from fw.stages import evaluate, reshape  # noqa: F401 (registers their components)
from fw.stages.generate import Generated

__all__ = ["Generated"]
