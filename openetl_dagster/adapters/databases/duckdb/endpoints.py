"""DuckDB as a source and as a target."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from openetl_dagster.adapters.databases.duckdb import DuckConfig
from openetl_dagster.adapters.databases.duckdb.staging import DuckStage, unsized_numbers
from openetl_dagster.adapters.databases.erasing import ErasingTarget
from openetl_dagster.adapters.databases.file_definitions import marks
from openetl_dagster.adapters.databases.file_source import FileDatabaseSource
from openetl_dagster.core.query import Query
from openetl_dagster.core.source import TableSchema
from openetl_dagster.core.target import Load, TableStatus
from openetl_dagster.runtime.disk.mapping import DiskMap
from openetl_dagster.sql.duckdb import types
from openetl_dagster.sql.duckdb.embedded import holdable, stream
from openetl_dagster.sql.duckdb.writer import DuckSession
from openetl_dagster.sql.state import REJECTS
from openetl_dagster.types.batches import Batches
from openetl_dagster.types.casting import cast_batch
from openetl_dagster.types.columns import select_fields


class DuckSource(FileDatabaseSource[DuckConfig, DuckSession]):
    # Whether it reads a target's table, while that target waits.
    is_reading_back = False

    def connect(self) -> DuckSession:
        file = self.existing_file(self.config.file(self.connection.directory), "DuckDB")
        return DuckSession(
            file, self.config.schema_, read_only=file not in self.connection.written_files, trace=self.connection.trace
        )

    def describe(self, table: str) -> TableSchema:
        if table not in self.shapes:
            shape = super().describe(table)
            self.session.allow_for(table if self.reads_table else None)
            return shape
        return self.shapes[table]

    def read(self, query: Query) -> Batches:
        session, schema = self.session, self.describe(query.table).schema
        is_scan = self.is_plain_table(query.table, session.file) or self.is_reading_back
        with session.scanning(select_fields(schema, query.fields)) if is_scan and not query.sort else nullcontext():
            yield from read_rows(session, query, schema, self.relation(query.table))

    def _table_shape(self, table: str) -> TableSchema:
        shape = super()._table_shape(table)
        return shape if self.session.key_holds(table, shape) else replace(shape, primary_key=())

    def definition(self, table: str) -> dict[str, str]:
        return marks(*self.session.definitions(), table, self.config.custom_query)

    def version(self, table: str) -> str | None:
        return self.stamp(self.session.file, ".wal") if self.is_plain_table(table, self.session.file) else None

    def probe(self, table: str) -> str:
        content = f"SELECT count(*), sum(hash(_openetl_row)) FROM (FROM {self.relation(table)}) AS _openetl_row"
        return self.version(table) or repr(self.session.rows(content))


class DuckTarget(ErasingTarget[DuckConfig, DuckSession]):
    def connect(self) -> DuckSession:
        file, looks_only = self.config.file(self.connection.directory), self.connection.read_only
        file = Path(":memory:") if looks_only and not file.exists() else file
        return DuckSession(file, self.config.schema_, read_only=False, trace=self.connection.trace)

    def status(self, table: str) -> TableStatus:
        status = super().status(table)
        if status.exists:
            self.session.allow_for(table)
        return status

    def begin(self, load: Load) -> DuckStage:
        return DuckStage(self.session, load, self.connect)

    def preview(self, load: Load) -> list[str]:
        return super().preview(unsized_numbers(self.session, load).assumed())

    def rejects(self, table: str, pipeline: str) -> Mapping[str, str]:
        """In one scan, since there is no index to fetch them by."""
        session = self.session
        if (shape := session.shape(REJECTS)) is None:
            return {}
        session.allow_for(REJECTS)
        about = f"table_name = {session.literal(session.fold_name(table))} AND pipeline = {session.literal(pipeline)}"
        select = f"SELECT id, reject FROM {session.relation(REJECTS)} WHERE {about}"
        with nullcontext() if session.is_shared() else session.scanning(shape.schema), session.translated():
            batches = stream(session.connection, select, 1000, session.memory.rejects.bytes)
            return DiskMap(pair for batch in batches for pair in zip(*batch.to_pydict().values(), strict=True))

    def reader(self) -> DuckSource:
        # One process cannot have a file open in two ways.
        opened = (self.session.file,) if "session" in vars(self) else ()
        reader = DuckSource(replace(self.connection, endpoint="table_query", written_files=opened))
        reader.is_reading_back = True
        return reader


def read_rows(session: DuckSession, query: Query, whole: pa.Schema, relation: str) -> Batches:
    schema = select_fields(whole, query.fields)
    columns = [f"CAST({session.quote(field.name)} AS {types.sql_type(holdable(field).type)})" for field in schema]
    session.note(select := session.select(query, whole, relation, columns))
    with session.translated():
        for batch in stream(session.connection, select, query.batch_size, session.memory.chunk.bytes):
            yield cast_batch(batch, schema)
