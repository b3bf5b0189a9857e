"""Finding a model's files. One is absent only if its folder, or a 404 of the hub, says so."""

import functools
import logging
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from transformers.utils import cached_file

log = logging.getLogger(__name__)


def source(name: str, revision: str | None) -> dict[str, Any]:
    """The arguments of a `from_pretrained`."""
    return {"revision": revision, "local_files_only": only_cached(name)}


def cached_folder(name: str, revision: str | None) -> Path:
    return Path(cached_file(name, "config.json", revision=revision, local_files_only=True)).parent


def has_file(name: str, revision: str | None, *files: str) -> bool:
    return any(fetch(name, revision, file) for file in files)


def fetch(name: str, revision: str | None, file: str) -> Path | None:
    """That file of a folder or of a model on the hub, if it has one."""
    if Path(name).is_dir():
        return Path(name, file) if Path(name, file).is_file() else None
    known = hub.try_to_load_from_cache(name, file, revision=revision)
    # A cache that was filled file by file notes those that do not exist. A whole copy does not.
    is_settled = known is not None or not (_cache_of(name) / ".no_exist").is_dir()
    if hub.constants.HF_HUB_OFFLINE or (only_cached(name) and is_settled):
        return Path(known) if isinstance(known, str) else None
    try:
        return Path(hub.hf_hub_download(name, file, revision=revision))
    except OSError as error:
        was_absent = known is not None and not isinstance(known, str)
        if was_absent or 404 in (_status(error), _status(error.__cause__)):
            return None
        raise


@functools.cache
def only_cached(name: str) -> bool:
    """Asks the hub once. Without it, `transformers` retries each file, and fails on some errors."""
    if Path(name).is_dir() or not _cache_of(name).is_dir():
        return False
    try:
        hub.get_hf_file_metadata(hub.hf_hub_url(name, "config.json"))
    except Exception as error:  # of whichever HTTP library the hub's client uses
        if _status(error) != 404:
            log.info('The hub does not serve "%s" now, so it comes from the cache.', name)
            return True
    return False


def _cache_of(name: str) -> Path:
    return Path(hub.constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")


def _status(error: BaseException | None) -> int | None:
    return error.response.status_code if isinstance(error, hub.errors.HfHubHTTPError) else None
