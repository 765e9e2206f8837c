"""Objects as files for the readers: each fixed to one ETag, and read in ranges."""

import io
import threading
from collections import OrderedDict
from dataclasses import dataclass

import pyarrow as pa

from openetl_dagster.adapters.s3.bucket import CONFLICT, MISSING, Bucket, Entry, answered
from openetl_dagster.formats.file import File, Kind
from openetl_dagster.types.errors import AdapterError, ErrorCode

_BLOCK_BYTES = 1 << 20
_MOST_AHEAD = 8
_KEPT_BLOCKS = 32


class Objects:
    """Keeps the latest blocks, since readers pass over a file's start, or a small file, several times."""

    def __init__(self, bucket: Bucket) -> None:
        self.bucket = bucket
        self._blocks: OrderedDict[tuple[Entry, int], bytes] = OrderedDict()
        self._lock = threading.Lock()

    def file(self, entry: Entry, format: Kind) -> "Object":
        return Object(_Opener(self, entry), entry.key, self.bucket.url(entry.key), format, entry.size, None, entry)

    def block(self, entry: Entry, number: int) -> bytes:
        with self._lock:
            if (entry, number) in self._blocks:
                self._blocks.move_to_end((entry, number))
                return self._blocks[entry, number]
            # The longer a read has gone straight on, the more is fetched at once.
            behind = next((n for n in range(_MOST_AHEAD) if (entry, number - n - 1) not in self._blocks), _MOST_AHEAD)
        start = number * _BLOCK_BYTES
        data = self._fetch(entry, start, min(start + max(behind, 1) * _BLOCK_BYTES, entry.size))
        with self._lock:
            for later, offset in enumerate(range(0, len(data), _BLOCK_BYTES)):
                self._blocks[entry, number + later] = data[offset : offset + _BLOCK_BYTES]
            while len(self._blocks) > _KEPT_BLOCKS:
                self._blocks.popitem(last=False)
        return data[:_BLOCK_BYTES]

    def _fetch(self, entry: Entry, start: int, end: int) -> bytes:
        try:
            reply = self.bucket.call("get_object", Key=entry.key, IfMatch=entry.etag, Range=f"bytes={start}-{end - 1}")
        except AdapterError as error:
            if answered(error, *CONFLICT, *MISSING, "InvalidRange"):
                raise changed(self.bucket.url(entry.key)) from None
            raise
        # Not every store heeds IfMatch.
        if not same_etag(reply["ETag"], entry.etag) or len(reply["Body"]) != end - start:
            raise changed(self.bucket.url(entry.key))
        return bytes(reply["Body"])


@dataclass(frozen=True)
class Object(File):
    entry: Entry

    @property
    def version(self) -> str:
        return self.entry.etag.strip('"')

    def check_unchanged(self) -> None:
        now = self.filesystem.objects.bucket.entry(self.entry.key)
        if now is None or not same_etag(now.etag, self.entry.etag):
            raise changed(self.name)


def same_etag(one: str, other: str) -> bool:
    """Some stores quote it in headers and not in listings."""
    return one.strip('"') == other.strip('"')


def changed(name: str) -> AdapterError:
    message = f"{name} changed while it was being read. Run again."
    return AdapterError(message, ErrorCode.DOWNLOAD_FAILED, retryable=True, context={"file": name})


@dataclass(frozen=True)
class _Opener:
    """The part of a pyarrow filesystem that readers use."""

    objects: Objects
    entry: Entry

    def open_input_file(self, path: str) -> pa.NativeFile:
        return pa.PythonFile(_Ranges(self.objects, self.entry), "r")

    def open_input_stream(self, path: str, compression: str | None) -> pa.NativeFile:
        return pa.input_stream(self.open_input_file(path), compression)


class _Ranges(io.RawIOBase):
    def __init__(self, objects: Objects, entry: Entry) -> None:
        self._objects, self._entry, self._position = objects, entry, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._entry.size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        end, pieces = self._entry.size if size < 0 else min(self._position + size, self._entry.size), []
        while self._position < end:
            number, offset = divmod(self._position, _BLOCK_BYTES)
            pieces.append(self._objects.block(self._entry, number)[offset : offset + end - self._position])
            self._position += len(pieces[-1])
        return b"".join(pieces)
