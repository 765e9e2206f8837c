"""A PostgreSQL connection with its catalog."""

from functools import cached_property
from typing import Any

import pyarrow as pa

from openetl_dagster.adapters.databases.postgresql.catalog import TypeCatalog
from openetl_dagster.adapters.databases.postgresql.client import PostgresClient
from openetl_dagster.adapters.databases.postgresql.errors import translated
from openetl_dagster.adapters.databases.postgresql.types import DIALECT, PgType
from openetl_dagster.core.source import TableSchema
from openetl_dagster.sql.reader import SqlReader, parents_first


class PostgresReader(PostgresClient, SqlReader):
    @cached_property
    def catalog(self) -> TypeCatalog:
        return TypeCatalog(self)

    def tables(self) -> list[str]:
        """Leaves out views, tables of extensions, and child tables that are read in full through their parent."""
        is_own = "NOT EXISTS (SELECT FROM pg_depend WHERE classid = {0}.tableoid AND objid = {0}.oid AND deptype = 'e')"
        rows = self.rows(
            "SELECT relname FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace "
            f"WHERE nspname = {self.literal(self.schema)} AND relkind IN ('r', 'p') "
            f"AND {is_own.format('c')} AND NOT EXISTS (SELECT FROM pg_inherits JOIN pg_class p ON p.oid = inhparent "
            f"WHERE inhrelid = c.oid AND p.relnamespace = c.relnamespace AND {is_own.format('p')} "
            "AND NOT EXISTS (SELECT FROM pg_attribute a WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped "
            "AND NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = p.oid AND attname = a.attname))) ORDER BY 1"
        )
        references = self.rows(
            "SELECT c.relname, p.relname FROM pg_constraint JOIN pg_class c ON c.oid = conrelid "
            "JOIN pg_class p ON p.oid = confrelid AND p.relnamespace = c.relnamespace "
            f"JOIN pg_namespace n ON n.oid = c.relnamespace WHERE nspname = {self.literal(self.schema)}"
        )
        return parents_first([name for (name,) in rows], references)

    def table_schema(self, table: str) -> TableSchema | None:
        found = self.rows(
            "SELECT oid, relkind = 'r' AND EXISTS (SELECT FROM pg_inherits WHERE inhparent = oid) FROM pg_class "
            f"WHERE oid = to_regclass({self.literal(self.relation(table))}) AND relkind IN ('r', 'p', 'v', 'm', 'f')"
        )
        if not found:
            return None
        oid, has_children = found[0]
        fields = [type_.field(name) for name, type_ in self.catalog.columns(oid)]
        key = self.rows(
            "SELECT attname FROM pg_constraint, unnest(conkey) WITH ORDINALITY AS k (number, place), pg_attribute "
            f"WHERE conrelid = {oid} AND contype = 'p' AND attrelid = conrelid AND attnum = number ORDER BY place"
        )
        # A parent's key does not hold across the tables that inherit from it.
        return TableSchema(pa.schema(fields), () if has_children else tuple(name for (name,) in key))

    def query_schema(self, relation: str) -> TableSchema:
        with translated(self.failure):
            # Asking for binary results selects the protocol that allows only one statement.
            result = self.connection.execute(f"SELECT * FROM {relation} LIMIT 0".encode(), binary=True).pgresult
        assert result is not None
        names = ((result.fname(n) or b"").decode() for n in range(result.nfields))
        types = (self.catalog.type(result.ftype(n), result.fmod(n)) for n in range(result.nfields))
        return TableSchema(pa.schema(map(PgType.field, types, names)))

    def address(self, table: str) -> str:
        server = self.scalar("SELECT extract(epoch FROM pg_postmaster_start_time()) || '/' || current_database()")
        return f"{DIALECT}/{server}/{self.relation(table)}"

    def lock_key(self, name: str) -> str:
        return f"hashtextextended({self.literal('openetl ' + name)}, 0)"

    def row_hash(self, fields: list[pa.Field]) -> str:
        # hash_record would give -1.5 and 1.5 the same hash, and miss values that have swapped columns.
        return f'hashtextextended(ROW({self.names(field.name for field in fields)})::text COLLATE "C", 0)'

    def summary(self, select: str) -> list[tuple[Any, ...]]:
        # The planner overestimates the groups, and would sort all rows. Both servers must use the same time zone.
        self.execute("SET enable_sort = off; SET TimeZone = 'UTC'")
        rows = self.rows(select)
        self.execute("RESET enable_sort; RESET TimeZone")
        return rows
