"""MySQL as a target."""

from dataclasses import replace

from openetl_dagster.adapters.databases.mysql import MySqlConfig
from openetl_dagster.adapters.databases.mysql.session import MySqlSession
from openetl_dagster.adapters.databases.mysql.source import MySqlSource
from openetl_dagster.adapters.databases.target import SqlTarget


class MySqlTarget(SqlTarget[MySqlConfig, MySqlSession]):
    def connect(self) -> MySqlSession:
        return MySqlSession(self.connection, writes=True)

    def try_lock(self, table: str) -> bool:
        return self.session.try_lock(table)

    def reader(self) -> MySqlSource:
        return MySqlSource(replace(self.connection, endpoint="table_query"))

    def key_reader(self) -> MySqlSource:
        return _KeyReader(replace(self.connection, endpoint="table_query"), self.session)


class _KeyReader(MySqlSource):
    def pin(self, table: str, *, consistent: bool = False) -> None:
        """Leaves the load's connection outside a transaction."""
