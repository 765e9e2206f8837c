"""MySQL as a source: its tables, and their binlog."""

from contextlib import ExitStack
from typing import Any

from openetl_dagster.adapters.databases.mysql import MySqlConfig
from openetl_dagster.adapters.databases.mysql.reading.tables import MySqlTables
from openetl_dagster.adapters.strategies.log import LogReader, LogSource
from openetl_dagster.core.log import LogConsumer


class MySqlSource(LogSource[MySqlConfig], MySqlTables):
    def log_reader(self, table: str, consumer: LogConsumer, resources: ExitStack) -> LogReader[Any]:
        # Imported here, since only the log needs its library.
        from openetl_dagster.adapters.databases.mysql.log.reader import MySqlLog

        return MySqlLog(self, table, consumer, resources)
