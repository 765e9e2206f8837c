"""MySQL as a target."""

from collections.abc import Sequence

from openetl_dagster.adapters.databases.mysql import MySqlConfig
from openetl_dagster.adapters.databases.mysql.reading.tables import MySqlTables
from openetl_dagster.adapters.databases.mysql.writing.writer import MySqlWriter
from openetl_dagster.adapters.databases.target import SqlTarget


class MySqlTarget(SqlTarget[MySqlConfig, MySqlWriter]):
    def connect(self) -> MySqlWriter:
        return MySqlWriter(self.connection)

    def try_lock(self, table: str) -> bool:
        return self.session.try_lock(table)

    def reader(self) -> MySqlTables:
        return MySqlTables(self.source_connection)

    def key_reader(self) -> MySqlTables:
        return _KeyReader(self.source_connection, self.session)


class _KeyReader(MySqlTables):
    def begin_snapshot(self, tables: Sequence[str], *, consistent: bool = False) -> None:
        """Takes no snapshot, since the target's connection must stay outside a transaction."""
