"""A PostgreSQL connection with its catalog."""

from functools import cached_property
from typing import Any

import pyarrow as pa

from openetl_dagster.adapters.databases.postgresql.catalog import PostgresCatalog
from openetl_dagster.adapters.databases.postgresql.client import PostgresClient
from openetl_dagster.adapters.databases.postgresql.types import DIALECT
from openetl_dagster.core.source import TableSchema
from openetl_dagster.sql.ordering import parents_first
from openetl_dagster.sql.reader import SqlReader


class PostgresReader(PostgresClient, SqlReader):
    @cached_property
    def catalog(self) -> PostgresCatalog:
        return PostgresCatalog(self)

    def tables(self) -> list[str]:
        references = self.rows(
            "SELECT c.relname, p.relname FROM pg_constraint JOIN pg_class c ON c.oid = conrelid "
            "JOIN pg_class p ON p.oid = confrelid AND p.relnamespace = c.relnamespace "
            f"JOIN pg_namespace n ON n.oid = c.relnamespace WHERE nspname = {self.literal(self.schema)}"
        )
        return parents_first(self.catalog.tables(), references)

    def table_schema(self, table: str) -> TableSchema | None:
        return self.catalog.table(self.relation(table))

    def query_schema(self, relation: str) -> TableSchema:
        return self.catalog.query(relation)

    def address(self, table: str) -> str:
        server = self.scalar("SELECT extract(epoch FROM pg_postmaster_start_time()) || '/' || current_database()")
        return f"{DIALECT}/{server}/{self.relation(table)}"

    def lock_key(self, name: str) -> str:
        return f"hashtextextended({self.literal('openetl ' + name)}, 0)"

    def row_hash(self, fields: list[pa.Field]) -> str:
        # hash_record would give -1.5 and 1.5 the same hash, and miss values that have swapped columns.
        return f'hashtextextended(ROW({self.names(field.name for field in fields)})::text COLLATE "C", 0)'

    def summary(self, select: str) -> list[tuple[Any, ...]]:
        # The planner overestimates the number of groups, and would sort all rows. The time zone must be equal on both
        # servers.
        self.execute("SET enable_sort = off; SET TimeZone = 'UTC'")
        rows = self.rows(select)
        self.execute("RESET enable_sort; RESET TimeZone")
        return rows
