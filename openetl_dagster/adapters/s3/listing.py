"""Which objects a key, folder or glob stands for. The rules are those of local files."""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from pyarrow.fs import FileInfo

from openetl_dagster.adapters.files.config import FileConfig
from openetl_dagster.adapters.files.reading.listing import TABLE_DATA, TABLE_LOGS, Selection
from openetl_dagster.adapters.files.reading.tree import ROOT, Tree
from openetl_dagster.adapters.s3.bucket import Bucket, Entry
from openetl_dagster.adapters.s3.objects import Objects
from openetl_dagster.formats.file import File, Kind
from openetl_dagster.types.errors import AdapterError, ErrorCode


class KeySelection(Selection):
    def __init__(self, bucket: Bucket, config: FileConfig) -> None:
        self._objects = Objects(bucket)
        self._entries, logs = _candidates(bucket, config.path)
        super().__init__(Tree([*self._entries, *logs]), ROOT, config.path, config)

    def file(self, info: FileInfo, kind: Kind) -> File:
        return self._objects.file(self._entries[info.path], kind)

    def name(self, path: str) -> str:
        return self._objects.bucket.url(path.removeprefix(ROOT).removeprefix("/"))

    def not_found(self) -> AdapterError:
        hint = "Check path; where the keys have no known extension, set format."
        url = self._objects.bucket.url(self._pattern)
        return AdapterError(f"{url} matches no data file. {hint}", ErrorCode.NOT_FOUND)


def fixed_prefix(pattern: str) -> str:
    return re.split(r"[*?\[]", pattern.removeprefix("./"), maxsplit=1)[0]


def _candidates(bucket: Bucket, pattern: str) -> tuple[dict[str, Entry], list[str]]:
    """The objects by path, and some paths in the log of a table around them.

    One key is read with no listing, which the credential may not be allowed.
    """
    pattern, denied = pattern.removeprefix("./"), None
    try:
        if pattern and "*" not in pattern and not pattern.endswith("/") and (only := bucket.entry(pattern)):
            return {str(PurePosixPath(ROOT, pattern)): only}, []
    except AdapterError as error:
        # The answer to HEAD gives no reason, and is the same for a folder. A listing tells.
        if error.code != ErrorCode.AUTHENTICATION_FAILED:
            raise
        denied = error
    prefix, is_deep = fixed_prefix(pattern), True
    if rest := pattern.removeprefix(prefix):
        is_deep = "/" in rest or "**" in rest
    else:
        prefix = prefix and prefix.rstrip("/") + "/"
    # Consoles stand an empty object in for a folder.
    found = {f"{ROOT}/{one.key}": one for one in bucket.entries(prefix, is_deep=is_deep) if not one.key.endswith("/")}
    if denied and not found:
        raise denied
    may_be_table = any(path.lower().endswith(TABLE_DATA) for path in found)
    logs = [log for log in _log_places(prefix) if may_be_table and not (is_deep and log.startswith(prefix))]
    return found, [f"{ROOT}/{key}" for log in logs for key in _first_keys(bucket, log)]


def _log_places(prefix: str) -> Iterator[str]:
    """Where a table that holds these keys would have its log: above its partitions, and for Iceberg beside `data`."""
    folders = prefix.split("/")[:-1]
    while folders and "=" in folders[-1]:
        folders.pop()
    for log in TABLE_LOGS:
        if log != "metadata":
            yield "/".join((*folders, log, ""))
        elif folders[-1:] == ["data"]:
            yield "/".join((*folders[:-1], log, ""))


def _first_keys(bucket: Bucket, prefix: str) -> list[str]:
    try:
        return [item["Key"] for item in bucket.call("list_objects_v2", Prefix=prefix, MaxKeys=20).get("Contents", ())]
    except AdapterError as error:
        # A policy may allow listing only the prefix that is read.
        if error.code != ErrorCode.AUTHENTICATION_FAILED:
            raise
        return []
