"""Which objects a key, folder or glob stands for. The rules are those of local files."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import PurePosixPath

from pyarrow.fs import FileInfo, FileSelector, FileType

from openetl_dagster.adapters.files.config import Format
from openetl_dagster.adapters.files.readers.base import File
from openetl_dagster.adapters.files.readers.listing import Selection
from openetl_dagster.adapters.s3.bucket import Bucket, Entry
from openetl_dagster.adapters.s3.objects import Objects
from openetl_dagster.core.errors import AdapterError, ErrorCode

# Selection takes keys for absolute paths.
_ROOT = "/bucket"


class KeySelection:
    def __init__(self, bucket: Bucket, pattern: str, format: Format | None) -> None:
        self._objects, self._pattern = Objects(bucket), pattern
        self._entries = _candidates(bucket, pattern)
        self._selection = Selection(_Tree(self._entries), _ROOT, pattern, format)

    def files(self) -> list[File]:
        try:
            found = self._selection.files()
        except AdapterError as error:
            if error.code != ErrorCode.NOT_FOUND:
                raise
            hint = "Check path; where the keys have no known extension, set format."
            raise AdapterError(
                f"{self._objects.bucket.url(self._pattern)} matches no data file. {hint}", error.code
            ) from None
        return [self._objects.file(self._entries[file.path], file.format) for file in found]

    def holds(self, key: str) -> bool:
        return self._selection.holds(f"{_ROOT}/{key}")


def fixed_prefix(pattern: str) -> str:
    return re.split(r"[*?\[]", pattern.removeprefix("./"), maxsplit=1)[0]


def _candidates(bucket: Bucket, pattern: str) -> dict[str, Entry]:
    """By path. One key is read with no listing, which the credential may not be allowed."""
    pattern, denied = pattern.removeprefix("./"), None
    try:
        if pattern and "*" not in pattern and not pattern.endswith("/") and (only := bucket.entry(pattern)):
            return {str(PurePosixPath(_ROOT, pattern)): only}
    except AdapterError as error:
        # The answer to HEAD gives no reason, and is the same for a folder. A listing tells.
        if error.code != ErrorCode.AUTHENTICATION_FAILED:
            raise
        denied = error
    prefix = fixed_prefix(pattern)
    if rest := pattern.removeprefix(prefix):
        entries = bucket.entries(prefix, is_deep="/" in rest or "**" in rest)
    else:
        entries = bucket.entries(prefix and prefix.rstrip("/") + "/")
    # Consoles stand an empty object in for a folder.
    found = {f"{_ROOT}/{entry.key}": entry for entry in entries if not entry.key.endswith("/")}
    if denied and not found:
        raise denied
    return found


class _Tree:
    """Paths as folders and files: the part of a pyarrow filesystem that Selection uses."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._files = set(paths)
        self._folders: dict[str, set[str]] = defaultdict(set)
        for path in self._files:
            while folder := path.rpartition("/")[0]:
                self._folders[folder].add(path)
                path = folder

    def get_file_info(self, path: str | FileSelector) -> FileInfo | list[FileInfo]:
        if isinstance(path, FileSelector):
            return [info for child in self._folders[path.base_dir] for info in self._infos(child)]
        return next(iter(self._infos(path)), FileInfo(path, FileType.NotFound))

    def _infos(self, path: str) -> list[FileInfo]:
        """One name can be both."""
        kinds = {FileType.Directory: self._folders, FileType.File: self._files}
        return [FileInfo(path, kind) for kind, paths in kinds.items() if path in paths]
