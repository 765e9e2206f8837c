"""PostgreSQL as a source: its tables, and their log."""

from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import replace

from openetl_dagster.adapters.databases.postgresql import PostgresConfig
from openetl_dagster.adapters.databases.postgresql.log import leftovers, tables
from openetl_dagster.adapters.databases.postgresql.log.reader import PostgresLog
from openetl_dagster.adapters.databases.postgresql.reading.tables import PostgresTables
from openetl_dagster.adapters.strategies.log import LogSource
from openetl_dagster.core.log import LogConsumer
from openetl_dagster.core.source import TableSchema


class PostgresSource(LogSource[PostgresConfig], PostgresTables):
    keeps_log = True

    def log_reader(self, table: str, consumer: LogConsumer, resources: ExitStack) -> PostgresLog:
        return PostgresLog(self, table, consumer, resources)

    def leftovers(self, pipelines: Collection[str]) -> list[str]:
        return [retained.advice for retained in leftovers.unclaimed(self.session, pipelines)]

    def inspect_table(self, table: str) -> TableSchema:
        schema = super().inspect_table(table)
        if schema.primary_key or not self.connection.reads_log:
            return schema
        # The log names rows by their replica identity, so that is the key.
        return replace(schema, primary_key=tuple(tables.with_partitions(self.session, table)[0].identity))
