"""Its class is in `base.py`."""

from fw.models.base import HuggingFaceModel

__all__ = ["HuggingFaceModel"]
