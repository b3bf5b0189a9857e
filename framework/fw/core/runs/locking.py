"""One process at a time in a folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from fw.config import UserError


@contextmanager
def exclusive_lock(path: Path) -> Iterator[None]:
    """The system holds the lock, so it ends with the process, however that ends."""
    lock = filelock.FileLock(path / ".lock")
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except filelock.Timeout as error:
        raise UserError(
            f"another process is training in {path}. Wait for it, or choose another --name."
        ) from error
    except OSError as error:
        raise UserError(
            f"cannot write to {path} ({error.strerror}). Choose another --logdir."
        ) from error
    try:
        yield
    finally:
        lock.release()


def is_locked(path: Path) -> bool | None:
    """Whether a process is working there. None if that cannot be told, as in a read-only folder."""
    if not (path / ".lock").exists():
        return False
    try:
        with filelock.FileLock(path / ".lock", blocking=False):
            return False
    except filelock.Timeout:
        return True
    except OSError:
        return None
