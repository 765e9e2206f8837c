"""The three ways to read a bucket: files as a table, the list of objects, and one object's bytes."""

import hashlib
import re
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import Any

import pyarrow as pa

from openetl_dagster.adapters.files.loaded import LoadedFiles
from openetl_dagster.adapters.files.readers.tree import ROOT
from openetl_dagster.adapters.files.source import FileSource
from openetl_dagster.adapters.s3.bucket import Bucket, Entry
from openetl_dagster.adapters.s3.config import DOWNLOAD, LIST, S3Config
from openetl_dagster.adapters.s3.listing import KeySelection
from openetl_dagster.adapters.s3.objects import changed, same_etag
from openetl_dagster.core.adapter import Connection
from openetl_dagster.core.query import Query
from openetl_dagster.core.source import Changes, Source, TableSchema
from openetl_dagster.types.batches import Batches
from openetl_dagster.types.errors import AdapterError, ErrorCode, invalid_config

# A key inside the hidden folder of some table.
BOOKKEEPING_KEY = re.compile(r"(^|/)\.[^/]+\.openetl/")
MAX_CONTENT_BYTES = 256 << 20
_LISTED = pa.schema(
    [("key", pa.string()), ("size", pa.int64()), ("lastModified", pa.timestamp("us", "UTC")), ("eTag", pa.string())]
)
_DOWNLOADED = pa.schema([("key", pa.string()), ("content", pa.binary())])


def open_source(connection: Connection[S3Config]) -> Source[Any]:
    if connection.config.path:
        return S3Files(connection)
    return OneObject(connection) if connection.endpoint == DOWNLOAD else ObjectList(connection)


class S3Files(FileSource):
    def __init__(self, connection: Connection[Any]) -> None:
        super().__init__(connection)
        self._bucket = Bucket(connection, self.resources, ErrorCode.DOWNLOAD_FAILED)

    @cached_property
    def selection(self) -> KeySelection:
        return KeySelection(self._bucket, self.config)

    def content(self, path: str) -> bytes | None:
        try:
            found = self._bucket.find("get_object", path)
        except AdapterError as error:
            if error.code != ErrorCode.AUTHENTICATION_FAILED:
                raise
            return None
        return bytes(found["Body"]) if found else None

    def holds(self, table: str, identity: str) -> bool:
        key = identity.removeprefix(self._bucket.identity(""))
        return key != identity and self.selection.holds(f"{ROOT}/{key}")


class ObjectList(Source[S3Config]):
    _changed: list[Entry] | None = None
    _is_appended = False

    def __init__(self, connection: Connection[S3Config]) -> None:
        super().__init__(connection)
        self.bucket = Bucket(connection, self.resources, ErrorCode.DOWNLOAD_FAILED)

    def entries(self) -> Iterator[Entry]:
        return (entry for entry in self.bucket.entries(self.config.prefix) if not BOOKKEEPING_KEY.search(entry.key))

    def check(self) -> None:
        self.find(LIST)

    def find(self, table: str) -> None:
        self.bucket.check(self.config.prefix)

    def list_tables(self) -> list[str]:
        return self.config.source_tables(self.connection.endpoint)

    def describe(self, table: str) -> TableSchema:
        return TableSchema(_LISTED, ("key",))

    def read(self, query: Query) -> Batches:
        entries = self.selected(query)
        while page := list(islice(entries, query.batch_size)):
            rows = [(entry.key, entry.size, entry.modified, entry.etag) for entry in page]
            yield pa.record_batch(list(zip(*rows, strict=True)), _LISTED).select(list(query.fields))

    def selected(self, query: Query) -> Iterator[Entry]:
        if self._is_appended and "key" not in query.fields:
            raise invalid_config('cdc tells objects apart by "key", so keep it in fields.')
        return self.entries() if self._changed is None else iter(self._changed)

    def narrow(self, position: Any, *, with_origin: bool) -> Changes:
        loaded, entries = _loaded(position), list(self.entries())
        self._changed = [entry for entry in entries if not loaded.has(entry.key, entry.etag)]
        self._is_appended = with_origin
        present = {entry.key: entry.etag for entry in entries}
        after = (loaded if position else _loaded(self.loaded)).position(present, is_void=not position)
        return Changes([entry.key for entry in self._changed], after)

    def count_missing(self, position: Any) -> int:
        return _loaded(position).count_missing({entry.key for entry in self.entries()})

    def is_current(self) -> bool:
        return True

    def probe(self, table: str) -> str:
        digest = hashlib.sha256()
        for entry in self.entries():
            digest.update(repr((entry.key, entry.etag)).encode())
        return digest.hexdigest()


def _loaded(position: Any) -> LoadedFiles:
    """Release 0.1.0 stored only the ETags by key."""
    is_flat = isinstance(position, dict) and all(isinstance(etag, str) for etag in position.values())
    return LoadedFiles({"files": position} if is_flat else position)


class OneObject(ObjectList):
    def entries(self) -> Iterator[Entry]:
        key = self.config.id or ""
        if (entry := self.bucket.entry(key)) is None:
            raise AdapterError(f"{self.bucket.url(key)} does not exist. Check bucket and id.", ErrorCode.NOT_FOUND)
        if entry.size > MAX_CONTENT_BYTES:
            raise invalid_config(
                f"{self.bucket.url(key)} is over {MAX_CONTENT_BYTES >> 20} MiB, the most that {DOWNLOAD} puts in "
                "one value. To read the rows in it, set path instead of id."
            )
        yield entry

    def find(self, table: str) -> None:
        next(self.entries())

    def describe(self, table: str) -> TableSchema:
        return TableSchema(_DOWNLOADED, ("key",))

    def read(self, query: Query) -> Batches:
        for entry in self.selected(query):
            reply = self.bucket.call("get_object", Key=entry.key)
            if not same_etag(reply["ETag"], entry.etag):
                raise changed(self.bucket.url(entry.key))
            yield pa.record_batch([[entry.key], [reply["Body"]]], _DOWNLOADED).select(list(query.fields))

    def holds(self, table: str, identity: str) -> bool:
        return identity == self.bucket.identity(self.config.id)
