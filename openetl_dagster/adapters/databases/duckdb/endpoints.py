"""DuckDB as a source and as a target."""

from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from openetl_dagster.adapters.databases.duckdb import DuckConfig, types
from openetl_dagster.adapters.databases.duckdb.session import DuckSession
from openetl_dagster.adapters.databases.file_source import FileDatabaseSource
from openetl_dagster.adapters.databases.target import SqlTarget
from openetl_dagster.core.casting import cast_batch
from openetl_dagster.core.embedded import holdable, stream
from openetl_dagster.core.source import Batches, Query, Shape
from openetl_dagster.core.types import select_fields


class DuckSource(FileDatabaseSource[DuckConfig, DuckSession]):
    def connect(self) -> DuckSession:
        file = self.existing_file(self.config.file(self.connection.directory), "DuckDB")
        return DuckSession(
            file, self.config.schema_, read_only=file not in self.connection.written_files, trace=self.connection.trace
        )

    def read(self, query: Query) -> Batches:
        return read_rows(self.session, query, self.describe(query.table).schema, self.relation(query.table))

    def _table_shape(self, table: str) -> Shape:
        shape = super()._table_shape(table)
        return shape if self.session.key_holds(table, shape) else replace(shape, primary_key=())

    def version(self, table: str) -> str | None:
        return self.stamp(self.session.file, ".wal") if self.is_plain_table(table, self.session.file) else None

    def probe(self, table: str) -> str:
        content = f"SELECT count(*), sum(hash(_openetl_row)) FROM (FROM {self.relation(table)}) AS _openetl_row"
        return self.version(table) or repr(self.session.rows(content))


class DuckTarget(SqlTarget[DuckConfig, DuckSession]):
    def connect(self) -> DuckSession:
        file, looks_only = self.config.file(self.connection.directory), self.connection.read_only
        file = Path(":memory:") if looks_only and not file.exists() else file
        return DuckSession(file, self.config.schema_, read_only=False, trace=self.connection.trace)

    def reader(self) -> DuckSource:
        # One process cannot have a file open in two ways.
        opened = (self.session.file,) if "session" in vars(self) else ()
        return DuckSource(replace(self.connection, endpoint="table_query", written_files=opened))


def read_rows(session: DuckSession, query: Query, whole: pa.Schema, relation: str) -> Batches:
    schema = select_fields(whole, query.fields)
    columns = [f"CAST({session.quote(field.name)} AS {types.sql_type(holdable(field).type)})" for field in schema]
    session.note(select := session.select(query, whole, relation, columns))
    with session.translated():
        for batch in stream(session.connection, select, query.batch_size):
            yield cast_batch(batch, schema)
