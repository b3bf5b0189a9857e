"""Keeping the result of slow work in the user's cache, for later runs."""

import functools
import hashlib
import json
import logging
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import safetensors
import safetensors.numpy

from fw.base.errors import summarize
from fw.base.paths import cache_folder
from fw.core.runs import storage

log = logging.getLogger(__name__)

_warn_once = functools.cache(log.warning)


def cache_key(inputs: Any) -> str:
    return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()


def mark_used(entry: Path) -> None:
    """For `fw cache`, which prunes by the time of last use."""
    with suppress(OSError):  # someone else's cache may be read-only
        os.utime(entry)


def cached_arrays(
    name: str, inputs: Any, compute: Callable[[], Mapping[str, np.ndarray]]
) -> dict[str, np.ndarray]:
    """The result of `compute`, which is kept in the folder `name` of the cache.

    `inputs` is JSON that stands for all that the result depends on, the code's version included.
    """
    file = cache_folder() / name / f"{cache_key(inputs)}.safetensors"
    if file.is_file():
        try:
            mark_used(file)
            return dict(safetensors.numpy.load_file(file))
        except (OSError, safetensors.SafetensorError) as error:
            log.warning("Cannot read %s (%s), so it is made again.", file, summarize(error))
    # safetensors stores an array's memory as it lies, whatever its strides.
    arrays = {key: np.asarray(array, order="C") for key, array in compute().items()}
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(cache_folder() / f".{name}.lock"):  # several ranks may write at once
            storage.write_bytes(file, safetensors.numpy.save(arrays))
    except OSError as error:
        _warn_once(f"Cannot cache in {file.parent} ({error.strerror}). FW_CACHE can move it.")
    return arrays
