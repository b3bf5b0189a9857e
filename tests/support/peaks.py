"""A plugin. Each process that loads it writes its peak memory to peak-<rank>.json as it ends."""

import atexit
import json
import os
import re
from pathlib import Path

import torch

RANK = int(os.environ.get("LOCAL_RANK", "0"))


def host_peak():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@atexit.register
def write():
    device = torch.cuda.max_memory_allocated(RANK) if torch.cuda.is_available() else 0
    Path(f"peak-{RANK}.json").write_text(json.dumps({"device": device, "host": host_peak()}))


if torch.cuda.is_available():
    torch.cuda.set_device(RANK)
    torch.cuda.reset_peak_memory_stats()
