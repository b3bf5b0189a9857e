"""Tuning the C allocator. Only a command does this, since a library's process is not ours."""

import os
import platform

from fw.base import allocator


def keep_freed_memory(device: str) -> None:
    """glibc hands each large tensor back to the system, so every step pays to fault it in again."""
    from fw.core.runtime.devices import choose_device

    user_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if choose_device(device).type == "cpu" and platform.libc_ver()[0] == "glibc" and not user_tuned:
        allocator.keep()
