"""Which files a pipeline has loaded, as its position stores them."""

import hashlib
from base64 import b64decode, b64encode
from collections.abc import Collection, Mapping
from typing import Any

_NAME_BYTES, _VERSION_BYTES = 8, 4
_VOID = bytes(_VERSION_BYTES)


class LoadedFiles:
    """Files that are still there are kept by name. One that is gone shrinks to a hash of its name and version.

    It cannot be forgotten altogether: a file that returns must not be loaded twice, and its time does not tell it
    from a late one.
    """

    def __init__(self, position: Any) -> None:
        """The position may be that of another kind of source, if the pipeline has been changed."""
        is_ours = isinstance(position, dict) and isinstance(position.get("files"), dict)
        self._files: dict[str, str] = dict(position["files"]) if is_ours else {}
        packed, size = b64decode(position.get("gone", "") if is_ours else ""), _NAME_BYTES + _VERSION_BYTES
        entries = (packed[start : start + size] for start in range(0, len(packed), size))
        self._gone = {entry[:_NAME_BYTES]: entry[_NAME_BYTES:] for entry in entries}

    def __contains__(self, name: str) -> bool:
        return name in self._files or _hash(name, _NAME_BYTES) in self._gone

    def has(self, name: str, version: str) -> bool:
        if name in self._files:
            return self._files[name] == version
        return self._gone.get(_hash(name, _NAME_BYTES)) == _hash(version, _VERSION_BYTES)

    def rename(self, old: str, new: str, version: str) -> None:
        if self._files.get(old) == version and new not in self:
            self._files[new] = self._files.pop(old)

    def count_missing(self, present: Collection[str]) -> int:
        return len(self._absent(present))

    def position(self, present: Mapping[str, str], *, is_void: bool = False) -> dict[str, Any]:
        """Once the `present` versions are loaded. If `is_void`, the absent files are to be read should they return."""
        gone = b"".join(name + (_VOID if is_void else version) for name, version in self._absent(present).items())
        return {"files": dict(present)} | ({"gone": b64encode(gone).decode()} if gone else {})

    def _absent(self, present: Collection[str]) -> dict[bytes, bytes]:
        absent = dict(self._gone)
        for name in present if absent else ():
            absent.pop(_hash(name, _NAME_BYTES), None)
        missing = ((name, version) for name, version in self._files.items() if name not in present)
        return absent | {_hash(name, _NAME_BYTES): _hash(version, _VERSION_BYTES) for name, version in missing}


def _hash(text: str, size: int) -> bytes:
    return hashlib.sha256(text.encode(errors="surrogateescape")).digest()[:size]
