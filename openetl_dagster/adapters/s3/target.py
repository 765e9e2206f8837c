"""A bucket as a target: files that hold a table, or an object for each row."""

from typing import Any

from openetl_dagster.adapters.files.target import FileTarget
from openetl_dagster.adapters.files.writing.errors import translated
from openetl_dagster.adapters.files.writing.parts import tidy
from openetl_dagster.adapters.files.writing.table import StoredTable, WrittenFiles
from openetl_dagster.adapters.s3.bucket import Bucket
from openetl_dagster.adapters.s3.config import UPLOAD, S3Config
from openetl_dagster.adapters.s3.shelf import S3Shelf
from openetl_dagster.adapters.s3.uploads import Uploads
from openetl_dagster.core.adapter import Connection
from openetl_dagster.core.load import Load
from openetl_dagster.core.target import Stage, TableStatus
from openetl_dagster.types.errors import ErrorCode, invalid_config


def open_target(connection: Connection[S3Config]) -> FileTarget:
    if connection.config.path and connection.endpoint == UPLOAD:
        raise invalid_config(f"{UPLOAD} takes each key from a row, so it has no path. Set prefix, or no endpoint_id.")
    return S3Target(connection) if connection.config.path else UploadTarget(connection)


class S3Target(FileTarget):
    config: S3Config

    def __init__(self, connection: Connection[Any]) -> None:
        super().__init__(connection)
        self.bucket = Bucket(connection, self.resources, ErrorCode.UPLOAD_FAILED)
        self._shelves: dict[str, S3Shelf] = {}

    def shelf(self, table: str) -> S3Shelf:
        if table not in self._shelves:
            key = self.config.target_key(table)
            self._shelves[table] = S3Shelf(self.bucket, key, self.connection.directory, self.resources)
        return self._shelves[table]

    def address(self, table: str) -> str:
        self.bucket.check(str(key := self.config.target_key(table)))
        return self.bucket.identity(key)

    def try_lock(self, table: str) -> bool:
        shelf = self.shelf(table)
        with translated(str(shelf.scratch)):
            if not shelf.lease.is_held and shelf.lease.try_acquire():
                # What a killed run left goes now, even if this run finds nothing to load.
                tidy(shelf)
        return shelf.lease.is_held

    def reader(self) -> WrittenFiles:
        return WrittenFiles(self.connection, self._at_rest)

    def _at_rest(self, table: str) -> StoredTable:
        """Another run would replace the files while their rows are being read."""
        with translated(str(self.shelf(table).scratch)):
            self.shelf(table).lock()
        return self.stored(table)


class UploadTarget(S3Target):
    """Its manifest holds states and rejects, and no files."""

    def status(self, table: str) -> TableStatus:
        states = self.state_store(table).load().states
        return TableStatus(bool(states), states, default_mode="append")

    def stage(self, load: Load) -> Stage:
        return Uploads(self.bucket, self.config.prefix, self.shelf(load.table), load)

    def repeated_keys(self, table: str, keys: list[str]) -> int:
        """A bucket holds each key once."""
        return 0

    def stored(self, table: str) -> StoredTable:
        raise invalid_config(f"{UPLOAD} writes no table that could be read back. To write one, set config.path.")
