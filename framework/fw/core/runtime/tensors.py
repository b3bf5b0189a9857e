"""Making tensors on a device from lists and arrays, without waiting for that device."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch


def to_tensor(values: Any, device: torch.device, dtype: torch.dtype = torch.long) -> torch.Tensor:
    """Copies nested lists to a device, without making the host wait for a GPU."""
    pinned = device.type == "cuda"  # only then can the copy overlap the GPU's work
    if pinned and isinstance(values, np.ndarray):  # torch pins those only in a second step
        on_host = torch.tensor(values, dtype=dtype, device="cpu").pin_memory()
    else:
        on_host = torch.tensor(values, dtype=dtype, device="cpu", pin_memory=pinned)
    return on_host.to(device, non_blocking=pinned)


def pad_rows(
    rows: Sequence[Sequence[int]], device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    """Ids padded with zeros on the right, and a mask of the real ones; both [rows, longest]."""
    width = max(map(len, rows))
    ids = [[*row, *[0] * (width - len(row))] for row in rows]
    mask = [[1] * len(row) + [0] * (width - len(row)) for row in rows]
    return to_tensor(ids, device), to_tensor(mask, device)
