"""PostgreSQL as a source. All reads of one sync see one snapshot."""

from collections.abc import Collection, Iterator
from contextlib import closing
from dataclasses import replace
from datetime import datetime
from typing import Self

import pyarrow as pa

from openetl_dagster.adapters.databases.log import LoggedSqlSource
from openetl_dagster.adapters.databases.postgresql import PostgresConfig, changes, decoding, definitions, snapshots
from openetl_dagster.adapters.databases.postgresql.copy import copy_out
from openetl_dagster.adapters.databases.postgresql.encoding import BINARY_HEADER, BINARY_TRAILER
from openetl_dagster.adapters.databases.postgresql.log import leftovers, tables
from openetl_dagster.adapters.databases.postgresql.log.reader import PostgresLog
from openetl_dagster.adapters.databases.postgresql.session import PostgresSession
from openetl_dagster.adapters.databases.postgresql.types import DIALECT, PgType
from openetl_dagster.core.fingerprints import fingerprint
from openetl_dagster.core.query import Part, Query, RawRows
from openetl_dagster.core.source import TableSchema
from openetl_dagster.types.batches import Batches
from openetl_dagster.types.columns import family, require_column, select_fields
from openetl_dagster.types.errors import ErrorCode


class PostgresSource(LoggedSqlSource[PostgresConfig, PostgresSession]):
    keeps_log = True
    snapshot_id: str | None = None
    # The arrays that travel as text, where the log has decided that.
    irregular: list[str] | None = None
    # A query that must give no rows after a read.
    _recheck: str | None = None
    _marks: str | None = None

    def connect(self) -> PostgresSession:
        return PostgresSession(self.connection, ErrorCode.DOWNLOAD_FAILED)

    def open_log(self, table: str) -> PostgresLog:
        return PostgresLog(self, table)

    def leftovers(self, pipelines: Collection[str]) -> list[str]:
        return [kept.advice for kept in leftovers.unclaimed(self.session, pipelines)]

    def describe(self, table: str) -> TableSchema:
        is_new, shape = table not in self.shapes, super().describe(table)
        if is_new and self.reads_log and not shape.primary_key:
            identity = tables.pieces(self.session, table)[0].identity
            self.shapes[table] = replace(shape, primary_key=tuple(identity))
        return self.shapes[table]

    def pin(self, table: str, exported: str | None = None) -> None:
        """Takes a snapshot, or the one that another connection has exported."""
        snapshot = snapshots.take(self.session, self.relation(table), is_named=self.reads_table, exported=exported)
        self.snapshot_id = snapshot.id
        self._recheck = snapshots.REPLACED if snapshot.may_lock_more else None
        self._marks = None
        self.shapes.clear()
        self.session.catalog.forget()

    def definition(self, table: str) -> dict[str, str]:
        schema = self.describe(table).schema
        return definitions.marks(self.session, self.relation(table), schema, is_named=self.reads_table)

    def snapshot(self, query: Query) -> TableSchema:
        table = query.table
        if self.log is None:
            self.pin(table)
        shape = self.describe(table)
        irregular = self.irregular_arrays(query, shape.schema) if self.irregular is None else self.irregular
        as_text = {*self._as_text(shape.schema), *irregular}
        fields = [field.with_type(pa.string()) if field.name in as_text else field for field in shape.schema]
        self.shapes[table] = replace(shape, schema=pa.schema(fields))
        return self.shapes[table]

    def _as_text(self, schema: pa.Schema) -> Collection[str]:
        if self.config.tables:
            # Each of several tables may have only some of the columns.
            return self.config.as_text
        return [require_column(schema.names, name, "config.as_text") for name in self.config.as_text]

    def read(self, query: Query) -> Batches:
        return self.changed.rows(query) if self.changed else self.scan(query)

    def scan(self, query: Query, within: str = "TRUE") -> Batches:
        schema = select_fields(self.describe(query.table).schema, query.fields)
        select = self._select(query, [decoding.expression(self.session, field) for field in schema], within)
        with closing(decoding.fetch(self.session, self.snapshot_id, select, schema, self._recheck)) as batches:
            for batch in batches:
                for start in range(0, batch.num_rows, query.batch_size):
                    yield batch.slice(start, query.batch_size)

    def read_raw(self, query: Query) -> RawRows:
        schema = select_fields(self.describe(query.table).schema, query.fields)
        format_ = "binary" if all(PgType.of(field).binary_is_portable for field in schema) else "text"
        columns, changed = list(map(self.session.quote, query.fields)), self.changed

        def blocks() -> Iterator[tuple[bytes | bytearray, int]]:
            if not isinstance(changed, PostgresLog):
                yield from copy_out(self.session, self._select(query, columns), format_)
                if self._recheck and self.session.rows(self._recheck):
                    raise snapshots.replaced_error()
                return
            # The parts must make one stream.
            header, trailer = (BINARY_HEADER, BINARY_TRAILER) if format_ == "binary" else (b"", b"")
            yield header, 0
            for within in changed.conditions():
                part = copy_out(self.session, self._select(query, columns, within), format_)
                last, rows = next(part)
                del last[: len(header)]
                for following in part:
                    yield last, rows
                    last, rows = following
                yield last[: len(last) - len(trailer)], rows
            yield trailer, 0

        return RawRows(f"{DIALECT}/{format_}", blocks)

    def estimate_rows(self, query: Query) -> int:
        if self.changed:
            return self.changed.count
        return int(self.session.scalar(f"EXPLAIN (FORMAT JSON) {self._select(query, ['1'])}")[0]["Plan"]["Plan Rows"])

    def clock(self) -> datetime:
        return min(super().clock(), changes.clock(self.session))

    def open_writers(self, among: list[str] | None = None) -> list[str]:
        return changes.open_writers(self.session, among)

    def is_current(self) -> bool:
        return not self.session.scalar("SELECT pg_is_in_recovery()")

    def probe(self, table: str) -> str:
        if self.reads_log:
            return self.open_log(table).probe()
        return changes.probe(self.session, self.relation(table))

    def split(self, query: Query, rows: int) -> list[Part]:
        if self.changed or not self.reads_table:
            return []
        parts = self.estimate_rows(query) / rows
        return changes.split(self.session, self.relation(query.table), parts, self._defined_as(query.table))

    def twin(self) -> Self:
        twin = super().twin()
        twin.snapshot_id = self.snapshot_id
        twin.session.execute("; ".join(self.session.joining(self.snapshot_id)))
        return twin

    def is_unchanged(self, query: Query, rows: int) -> bool:
        assert query.part is not None
        if self.config.row_security:
            # A policy may show other rows than before, although no row has changed.
            return False
        relation, definition = self.relation(query.table), self._defined_as(query.table)
        tests = changes.unchanged_tests(self.session, relation, query.part, rows, definition)
        return all(self.session.rows(self._select(query, tests))[0])

    def _defined_as(self, table: str) -> str:
        self._marks = self._marks or fingerprint(self.definition(table))
        return self._marks

    def _select(self, query: Query, columns: list[str], within: str = "TRUE") -> str:
        schema, within = self.describe(query.table).schema, f"{within} AND {changes.part_condition(query.part)}"
        return self.session.select(query, schema, self.relation(query.table), columns, within)

    def irregular_arrays(self, query: Query, schema: pa.Schema, within: str = "TRUE") -> list[str]:
        """Columns with an array that a list cannot stand for: it has more dimensions, or does not start at 1."""
        arrays = [field.name for field in schema if family(field.type) == "list" and field.name in query.fields]
        if not arrays:
            return []
        tests = [f"bool_or(array_ndims({a}) > 1 OR array_lower({a}, 1) <> 1)" for a in map(self.session.quote, arrays)]
        (found,) = self.session.rows(self._select(replace(query, sort=(), limit=None), tests, within))
        return [name for name, irregular in zip(arrays, found, strict=True) if irregular]
