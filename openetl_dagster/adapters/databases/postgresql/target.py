"""PostgreSQL as a target."""

from collections.abc import Sequence

import pyarrow as pa
from pyarrow import csv

from openetl_dagster.adapters.databases.postgresql import PostgresConfig
from openetl_dagster.adapters.databases.postgresql.copy import copy_out
from openetl_dagster.adapters.databases.postgresql.reading import decoding
from openetl_dagster.adapters.databases.postgresql.reading.tables import PostgresTables
from openetl_dagster.adapters.databases.postgresql.writing.writer import PostgresWriter
from openetl_dagster.adapters.databases.source import SqlExtract
from openetl_dagster.adapters.databases.target import SqlTarget
from openetl_dagster.core.query import Query
from openetl_dagster.core.source import Extract
from openetl_dagster.types.batches import Batches
from openetl_dagster.types.casting import cast_rows
from openetl_dagster.types.columns import family, select_fields


class PostgresTarget(SqlTarget[PostgresConfig, PostgresWriter]):
    def connect(self) -> PostgresWriter:
        return PostgresWriter(self.connection)

    def try_lock(self, table: str) -> bool:
        session = self.session
        return bool(session.scalar(f"SELECT pg_try_advisory_lock({session.lock_key(session.relation(table))})"))

    def reader(self) -> PostgresTables:
        return PostgresTables(self.source_connection)

    def key_reader(self) -> PostgresTables:
        return _KeyReader(self.source_connection, self.session)


class _KeyReader(PostgresTables):
    """Reads with COPY as CSV over the target's own connection, so that no second connection is needed."""

    def snapshot(self, queries: Sequence[Query]) -> list[Extract]:
        return [SqlExtract(self, query.table) for query in queries]

    def read(self, query: Query, within: str = "TRUE") -> Batches:
        schema = select_fields(self.table_schema(query.table).columns, query.fields)
        if any(family(field.type) == "list" for field in schema):
            # Arrow cannot parse PostgreSQL's text for an array.
            yield from super().read(query)
            return
        columns = [
            self.session.as_text(field) if family(field.type) == "boolean" else decoding.expression(self.session, field)
            for field in schema
        ]
        for block, rows in copy_out(self.session, self.select(query, columns), "csv"):
            for texts in _parse(block, schema.names) if rows else ():
                yield pa.record_batch([cast_rows(texts[field.name], field)[0] for field in schema], schema=schema)


def _parse(block: bytearray, names: list[str]) -> list[pa.RecordBatch]:
    nulls = {"null_values": [""], "strings_can_be_null": True, "quoted_strings_can_be_null": False}
    as_text = csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), **nulls)
    whole = csv.ReadOptions(column_names=names, block_size=len(block) + 1)
    # An empty line is a key of one column that is NULL.
    lines = csv.ParseOptions(newlines_in_values=True, ignore_empty_lines=False)
    table = csv.read_csv(pa.BufferReader(bytes(block)), whole, lines, as_text)
    return list(table.to_batches())
