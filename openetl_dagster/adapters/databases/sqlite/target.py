"""SQLite as a target."""

from openetl_dagster.adapters.databases.erasing import ErasingTarget
from openetl_dagster.adapters.databases.sqlite import SqliteConfig
from openetl_dagster.adapters.databases.sqlite.source import SqliteSource
from openetl_dagster.adapters.databases.sqlite.writer import SqliteWriter


class SqliteTarget(ErasingTarget[SqliteConfig, SqliteWriter]):
    def connect(self) -> SqliteWriter:
        return SqliteWriter(self.connection)

    def reader(self) -> SqliteSource:
        return SqliteSource(self.source_connection)
