"""Temporary folders that do not outlive a killed run."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from filelock import FileLock, Timeout

_PREFIX = "openetl-scratch-"
# The process that uses a folder holds a lock on this file. The system releases the lock when the process dies.
_LOCK = "in-use"


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """An empty folder that only this user can read. If the process is killed, a later run removes it."""
    remove_abandoned_folders()
    with tempfile.TemporaryDirectory(prefix=_PREFIX) as name, FileLock(Path(name, _LOCK), thread_local=False):
        # "work" is created under the lock, so a folder that has "work" and is not locked has been abandoned.
        (folder := Path(name, "work")).mkdir()
        yield folder


def remove_abandoned_folders() -> None:
    _sweep(tempfile.gettempdir(), os.getpid())


@cache
def _sweep(parent: str, process: int) -> None:
    """Runs once in each process, since the temporary folder may be large."""
    for folder in Path(parent).glob(f"{_PREFIX}*"):
        # Another user's folder cannot be opened, and is theirs to remove.
        with suppress(Timeout, OSError):
            if not folder.is_symlink() and (folder / "work").exists():
                with FileLock(folder / _LOCK, blocking=False):
                    shutil.rmtree(folder)
