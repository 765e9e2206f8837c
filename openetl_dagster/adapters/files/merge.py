"""Merges rows into a file's, by lending both to a throwaway DuckDB database that runs the SQL targets' own logic."""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from openetl_dagster.adapters.databases.duckdb import DuckConfig
from openetl_dagster.adapters.databases.duckdb.endpoints import DuckTarget, read_rows
from openetl_dagster.core.adapter import Connection
from openetl_dagster.core.casting import cast_batch
from openetl_dagster.core.embedded import holdable
from openetl_dagster.core.source import Batches, Query
from openetl_dagster.core.state import TableState
from openetl_dagster.core.target import Load, Outcome


class Merge:
    """`load` is in the file's own names and types. `schema` is the whole file's, once the load has added to it."""

    def __init__(self, database: Path, load: Load, schema: pa.Schema) -> None:
        self.schema = schema
        self._target = DuckTarget(Connection(DuckConfig(path=str(database)), "table_insert", database.parent))
        self._held = pa.schema(holdable(field).remove_metadata() for field in schema)
        held = pa.schema(map(self._held.field, load.schema.names))
        self.staging = self._target.begin(self._lend(replace(load, schema=held, frozen=False, owned=False)))

    def close(self) -> None:
        self._target.close()

    def _lend(self, load: Load) -> Load:
        session = self._target.session
        columns = ", ".join(f"{session.quote(f.name)} {session.type_sql(session.stored(f))}" for f in self._held)
        self._relation = session.create_stage(load.table, columns, temporary=False)
        self._table = load.table
        return load

    def add_existing(self, batches: Iterable[pa.RecordBatch]) -> None:
        self._target.session.insert(self._relation, self._held, batches)

    def publish(self, state: TableState) -> Outcome:
        return self.staging.publish(state)

    def rows(self) -> Batches:
        query = Query(self._table, tuple(self.schema.names))
        with closing(read_rows(self._target.session, query, self._held, self._relation)) as batches:
            for batch in batches:
                yield cast_batch(batch, self.schema)
