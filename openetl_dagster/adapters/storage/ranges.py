"""Remote objects as files for the readers. Each is fixed to one ETag, and is fetched in ranges."""

import io
import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime

import pyarrow as pa

from openetl_dagster.formats.file import File
from openetl_dagster.types.errors import AdapterError, ErrorCode

_BLOCK_BYTES = 1 << 20
_MOST_BLOCKS_AHEAD = 8
_CACHED_BLOCKS = 32


@dataclass(frozen=True, slots=True)
class ObjectInfo:
    key: str
    size: int
    modified: datetime
    # Any text that changes with the content.
    etag: str
    # The mark that the object was uploaded with. A listing may leave it out.
    mark: str | None = None

    @property
    def version(self) -> str:
        """Some stores quote the ETag in headers, and not in listings."""
        return self.etag.strip('"')


@dataclass(frozen=True)
class RemoteFile(File):
    info: ObjectInfo
    head: Callable[[str], ObjectInfo | None]

    @property
    def version(self) -> str:
        return self.info.version

    def check_unchanged(self) -> None:
        if (now := self.head(self.path)) is None or now.version != self.version:
            raise changed(self.name)


def changed(name: str) -> AdapterError:
    message = f"{name} changed while it was being read. Run again."
    return AdapterError(message, ErrorCode.DOWNLOAD_FAILED, retryable=True, context={"file": name})


class BlockCache:
    """Keeps the latest blocks, since readers go over a file's start, or a small file, several times."""

    def __init__(self, read_range: Callable[[ObjectInfo, int, int], bytes]) -> None:
        self._read_range, self._lock = read_range, threading.Lock()
        self._blocks: OrderedDict[tuple[ObjectInfo, int], bytes] = OrderedDict()

    def read(self, info: ObjectInfo, start: int, length: int) -> bytes:
        end, pieces = min(start + length, info.size), []
        while start < end:
            number, offset = divmod(start, _BLOCK_BYTES)
            pieces.append(self.block(info, number)[offset : offset + end - start])
            start += len(pieces[-1])
        return b"".join(pieces)

    def block(self, info: ObjectInfo, number: int) -> bytes:
        with self._lock:
            if (info, number) in self._blocks:
                self._blocks.move_to_end((info, number))
                return self._blocks[info, number]
            # The longer a read has been sequential, the more blocks are fetched at once.
            gaps = (count for count in range(_MOST_BLOCKS_AHEAD) if (info, number - count - 1) not in self._blocks)
            ahead = max(next(gaps, _MOST_BLOCKS_AHEAD), 1)
        data = self._read_range(info, number * _BLOCK_BYTES, min((number + ahead) * _BLOCK_BYTES, info.size))
        with self._lock:
            for later, offset in enumerate(range(0, len(data), _BLOCK_BYTES)):
                self._blocks[info, number + later] = data[offset : offset + _BLOCK_BYTES]
            while len(self._blocks) > _CACHED_BLOCKS:
                self._blocks.popitem(last=False)
        return data[:_BLOCK_BYTES]


@dataclass(frozen=True)
class ObjectOpener:
    """Stands in for a pyarrow filesystem that holds one object."""

    cache: BlockCache
    info: ObjectInfo

    def open_input_file(self, path: str) -> pa.NativeFile:
        return pa.PythonFile(_RangeReader(self.cache, self.info), "r")

    def open_input_stream(self, path: str, compression: str | None) -> pa.NativeFile:
        return pa.input_stream(self.open_input_file(path), compression)


class _RangeReader(io.RawIOBase):
    def __init__(self, cache: BlockCache, info: ObjectInfo) -> None:
        self._cache, self._info, self._position = cache, info, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._info.size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        data = self._cache.read(self._info, self._position, self._info.size if size < 0 else size)
        self._position += len(data)
        return data
