"""The three ways to read a bucket: files as a table, the list of objects, and one object's bytes."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property
from itertools import islice
from typing import Any

import pyarrow as pa

from openetl_dagster.adapters.files.reading.tree import ROOT
from openetl_dagster.adapters.files.source import FileSource
from openetl_dagster.adapters.s3.bucket import Bucket, Entry
from openetl_dagster.adapters.s3.config import DOWNLOAD, S3Config
from openetl_dagster.adapters.s3.listing import KeySelection
from openetl_dagster.adapters.s3.objects import changed, same_etag
from openetl_dagster.adapters.strategies.files import ListingExtract, ListingSource
from openetl_dagster.adapters.strategies.loaded_files import LoadedFiles
from openetl_dagster.core.adapter import Connection
from openetl_dagster.core.query import Query
from openetl_dagster.core.source import ReadRequest, Source, TableSchema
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

    def reads(self, table: str, address: str) -> bool:
        key = address.removeprefix(self._bucket.identity(""))
        return key != address and self.selection.holds(f"{ROOT}/{key}")


class ObjectList(ListingSource[S3Config]):
    columns = _LISTED

    def __init__(self, connection: Connection[S3Config]) -> None:
        super().__init__(connection)
        self.bucket = Bucket(connection, self.resources, ErrorCode.DOWNLOAD_FAILED)
        # What `versions` has listed, so that the rows of a sync are just those of its position.
        self._listed: list[Entry] = []

    def entries(self) -> Iterator[Entry]:
        return (entry for entry in self.bucket.entries(self.config.prefix) if not BOOKKEEPING_KEY.search(entry.key))

    def batches(self, entries: Iterator[Entry], batch_size: int) -> Batches:
        while page := list(islice(entries, batch_size)):
            rows = [(entry.key, entry.size, entry.modified, entry.etag) for entry in page]
            yield pa.record_batch(list(zip(*rows, strict=True)), _LISTED)

    def check(self) -> None:
        self.require([])

    def require(self, tables: Sequence[str]) -> None:
        self.bucket.check(self.config.prefix)

    def tables(self) -> list[str]:
        return self.config.source_tables(self.connection.endpoint)

    def describe(self, tables: Sequence[str]) -> dict[str, TableSchema]:
        return dict.fromkeys(tables, TableSchema(self.columns, ("key",)))

    def versions(self) -> dict[str, str]:
        self._listed = list(self.entries())
        return {entry.key: entry.etag for entry in self._listed}

    def loaded_files(self, position: Any) -> LoadedFiles:
        """Release 0.1.0 stored only the ETags by key."""
        is_flat = isinstance(position, dict) and all(isinstance(etag, str) for etag in position.values())
        return LoadedFiles({"files": position} if is_flat else position)

    def open_files(self, request: ReadRequest, position: Any, resources: ExitStack) -> ListingExtract:
        if request.cdc is None:
            return _Objects(self, None)
        pipeline, loaded = self.connection.pipeline, self.loaded_files(position)
        if pipeline and pipeline.target.appends and "key" not in request.query(self.columns).fields:
            raise invalid_config('cdc tells objects apart by "key", so keep it in fields.')
        return _Objects(self, [entry for entry in self._listed if not loaded.has(entry.key, entry.etag)])

    def probe(self, table: str) -> str:
        digest = hashlib.sha256()
        for entry in self.entries():
            digest.update(repr((entry.key, entry.etag)).encode())
        return digest.hexdigest()


class OneObject(ObjectList):
    columns = _DOWNLOADED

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

    def reads(self, table: str, address: str) -> bool:
        return address == self.bucket.identity(self.config.id)

    def require(self, tables: Sequence[str]) -> None:
        next(self.entries())

    def batches(self, entries: Iterator[Entry], batch_size: int) -> Batches:
        for entry in entries:
            reply = self.bucket.call("get_object", Key=entry.key)
            if not same_etag(reply["ETag"], entry.etag):
                raise changed(self.bucket.url(entry.key))
            yield pa.record_batch([[entry.key], [reply["Body"]]], _DOWNLOADED)


class _Objects(ListingExtract):
    def __init__(self, source: ObjectList, entries: list[Entry] | None) -> None:
        """With no `entries`, all are listed while they are read."""
        super().__init__(TableSchema(source.columns, ("key",)), [entry.key for entry in entries or ()])
        self._source, self._entries = source, entries

    def rows(self, query: Query) -> Batches:
        entries = self._source.entries() if self._entries is None else iter(self._entries)
        for batch in self._source.batches(entries, query.batch_size):
            yield batch.select(list(query.fields))

    def is_current(self) -> bool:
        return True
