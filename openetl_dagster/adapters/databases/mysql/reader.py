"""A MySQL connection with its catalog."""

from typing import Any

import pyarrow as pa

from openetl_dagster.adapters.databases.mysql import catalog
from openetl_dagster.adapters.databases.mysql.client import MySqlClient
from openetl_dagster.adapters.databases.mysql.types import MySqlType
from openetl_dagster.core.source import TableSchema
from openetl_dagster.sql.ordering import parents_first
from openetl_dagster.sql.reader import SqlReader


class MySqlReader(MySqlClient, SqlReader):
    def execute(self, sql: str) -> int:
        return int(self.run(sql).rowcount)

    def fold_name(self, name: str) -> str:
        return self.fit_name(name).lower() if self.folds_tables else self.fit_name(name)

    def tables(self) -> list[str]:
        tables = self.rows(f"SHOW FULL TABLES FROM {self.quote(self.schema)}")
        references = self.rows(
            "SELECT table_name, referenced_table_name FROM information_schema.key_column_usage "
            f"WHERE table_schema = {self.literal(self.schema)} AND referenced_table_schema = table_schema"
        )
        names = sorted(name for name, kind in tables if kind in ("BASE TABLE", "SYSTEM VERSIONED"))
        return parents_first(names, references)

    def table_schema(self, table: str) -> TableSchema | None:
        return catalog.table_schema(self, self.relation(table))

    def query_schema(self, relation: str) -> TableSchema:
        described = self.run(f"SELECT * FROM {relation} LIMIT 0")._result.fields
        return TableSchema(pa.schema(MySqlType.of_result(one).field(one.name) for one in described))

    def table_info(self, table: str, what: str) -> Any:
        """Selects `what` from the table's row in information_schema.tables. None if there is no such table."""
        place = f"table_schema = {self.literal(self.schema)} AND table_name = {self.literal(self.fold_name(table))}"
        rows = self.rows(f"SELECT {what} FROM information_schema.tables WHERE {place}")
        return rows[0][0] if rows else None

    def address(self, table: str) -> str:
        server = self.scalar("SELECT CONCAT_WS('/', @@hostname, @@port, @@datadir)")
        return f"mysql/{server}/{self.fold_name(self.schema)}/{self.fold_name(table)}"

    def row_hash(self, fields: list[pa.Field]) -> str:
        values = [f"CAST({self.exact(self.quote(field.name), field)} AS BINARY)" for field in fields]
        row = ", ".join(f"COALESCE(LENGTH({value}), -1), {value}" for value in values)
        # A row that is longer than max_allowed_packet becomes NULL, and must then count as different.
        digest = f"COALESCE(SHA2(CONCAT_WS(',', {row}), 256), SHA2(UUID(), 256))"
        return f"CAST(CONV(LEFT({digest}, 15), 16, 10) AS SIGNED)"
