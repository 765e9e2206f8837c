"""PostgreSQL as a target."""

from dataclasses import replace

from openetl_dagster.adapters.databases.postgresql import PostgresConfig
from openetl_dagster.adapters.databases.postgresql.session import PostgresSession
from openetl_dagster.adapters.databases.postgresql.source import PostgresSource
from openetl_dagster.adapters.databases.target import SqlTarget
from openetl_dagster.core.errors import ErrorCode


class PostgresTarget(SqlTarget[PostgresConfig, PostgresSession]):
    def connect(self) -> PostgresSession:
        return PostgresSession(self.connection, ErrorCode.UPLOAD_FAILED)

    def try_lock(self, table: str) -> bool:
        session = self.session
        return bool(session.scalar(f"SELECT pg_try_advisory_lock({session.lock_key(session.relation(table))})"))

    def reader(self) -> PostgresSource:
        return PostgresSource(replace(self.connection, endpoint="table_query"))
