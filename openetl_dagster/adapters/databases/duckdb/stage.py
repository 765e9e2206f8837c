"""One load into DuckDB, where a number of no declared size gets its type from its values."""

from collections.abc import Callable, Iterator

import pyarrow as pa

from openetl_dagster.adapters.databases.duckdb.rewriting import DuckFileWriter
from openetl_dagster.adapters.databases.duckdb.sequences import advance_sequences
from openetl_dagster.adapters.databases.erasing import ErasingStage
from openetl_dagster.core.load import Load
from openetl_dagster.core.staging.unsized_numbers import UnsizedNumbers, without_key_check
from openetl_dagster.core.target import TableWrite
from openetl_dagster.sql.duckdb import types
from openetl_dagster.sql.duckdb.embedded import stream
from openetl_dagster.sql.stage import plan_table
from openetl_dagster.types.columns import family, is_number_text, native_of, type_name


def unsized_numbers(session: DuckFileWriter, load: Load) -> UnsizedNumbers:
    # DuckDB's own type for such numbers stays as it is.
    texts = [field for field in load.schema if is_number_text(field) and not _is_bignum(field)]
    shape = session.table_schema(load.table) if texts else None
    return UnsizedNumbers(load, shape and shape.columns, texts)


class DuckStage(ErasingStage):
    session: DuckFileWriter

    def __init__(self, session: DuckFileWriter, load: Load, connect: Callable[[], DuckFileWriter]) -> None:
        self._given, self._numbers = load, unsized_numbers(session, load)
        super().__init__(session, self._numbers.assumed(), connect)

    def _open_stage(self) -> str:
        self._use(self._given, self._numbers.staged(self.columns.fields, types.NUMBER_TEXT))
        return super()._open_stage()

    def prepare(self, write: TableWrite) -> None:
        session, table = self.session, self.load.table
        if self._numbers:
            self._size_numbers()
        if self.existing:
            # Before the commit, so that no kill can come between the two.
            advance_sequences(
                session, session.in_catalog(table), [session.relation(table), self.stage], self.schema.names
            )
        super().prepare(write)

    def _use(self, load: Load, stored: pa.Schema) -> None:
        """Marks the numbers that are held as text, so that they are compared by value."""
        self.schema = pa.schema(
            types.NUMBER_TEXT.with_name(field.name)
            if is_number_text(given) and type_name(field) == "VARCHAR"
            else field
            for given, field in zip(load.schema, stored, strict=True)
        )
        self.load = load.renamed(self.schema)

    def _size_numbers(self) -> None:
        session, merge, names = self.session, self.merge, self._numbers.names(self.schema)
        holders = {
            relation: [name for name in session.query_schema(relation).columns.names if name in names]
            for relation in filter(None, (self.stage, merge.deleted_keys, merge.live_keys))
        }

        def values() -> Iterator[pa.RecordBatch]:
            for relation, columns in holders.items():
                if columns:
                    yield from stream(session.connection, f"SELECT {session.names(columns)} FROM {relation}", 2**16)

        with session.translated():
            load = self._numbers.measured(self.schema, values())
        self.columns = plan_table(session, without_key_check(load), self.existing)
        self._use(load, pa.schema(self.columns.fields))
        merge.load = self.load
        for relation, columns in holders.items():
            for field in map(self.schema.field, columns):
                if family(field.type) != "text":
                    session.execute(f"ALTER TABLE {relation} ALTER {session.quote(field.name)} TYPE {type_name(field)}")


def _is_bignum(field: pa.Field) -> bool:
    native = native_of(field, types.DIALECT)
    return native is not None and native.sql == "BIGNUM"
