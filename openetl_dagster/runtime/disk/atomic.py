"""File writes that a crash cannot leave half done."""

import os
import shutil
import uuid
from contextlib import suppress
from pathlib import Path


def write_atomically(path: Path, content: bytes) -> None:
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.write_bytes(content)
        flush(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    flush(path.parent)


def replace_file(path: Path, successor: Path) -> None:
    """Moves `successor` over `path`. The file keeps its permissions and, where that is allowed, its owner."""
    shutil.copymode(path, successor)
    if os.name == "posix":
        with suppress(PermissionError):
            os.chown(successor, -1, path.stat().st_gid)
            os.chown(successor, path.stat().st_uid, -1)
    flush(successor)
    successor.replace(path)
    flush(path.parent)


def flush(path: Path) -> None:
    """Force a file, or a folder's list of names, to disk."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
