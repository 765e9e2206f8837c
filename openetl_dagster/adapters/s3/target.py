"""A bucket as a target: files that hold a table, or an object for each row."""

from openetl_dagster.adapters.files.target import FileTarget
from openetl_dagster.adapters.files.writing.table import StoredTable
from openetl_dagster.adapters.s3.config import UPLOAD, S3Config
from openetl_dagster.adapters.s3.store import S3Store
from openetl_dagster.adapters.s3.uploads import UploadStage
from openetl_dagster.core.adapter import Connection
from openetl_dagster.core.load import Load
from openetl_dagster.core.target import Stage, TableStatus
from openetl_dagster.types.errors import invalid_config


def open_target(connection: Connection[S3Config]) -> FileTarget:
    if connection.config.path and connection.endpoint == UPLOAD:
        raise invalid_config(f"{UPLOAD} takes each key from a row, so it has no path. Set prefix, or no endpoint_id.")
    return (FileTarget if connection.config.path else UploadTarget)(connection, S3Store)


class UploadTarget(FileTarget):
    """Its manifest holds states and rejects, and no files."""

    config: S3Config
    store: S3Store

    def status(self, table: str) -> TableStatus:
        states = self.state_store(table).load().states
        return TableStatus(bool(states), states, default_mode="append")

    def stage(self, load: Load) -> Stage:
        return UploadStage(self.store.bucket, self.config.prefix, self.state_store(load.table), load)

    def repeated_keys(self, table: str, keys: list[str]) -> int:
        """A bucket holds each key once."""
        return 0

    def stored(self, table: str) -> StoredTable:
        raise invalid_config(f"{UPLOAD} writes no table that could be read back. To write one, set config.path.")
