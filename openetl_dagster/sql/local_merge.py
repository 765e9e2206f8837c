"""Merges rows into a table's files, by lending both to a throwaway DuckDB that runs the SQL targets' own logic."""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from openetl_dagster.adapters.databases.duckdb import DuckConfig
from openetl_dagster.adapters.databases.duckdb.endpoints import DuckTarget, read_rows
from openetl_dagster.adapters.files.table import StoredTable
from openetl_dagster.config.filters import conditions
from openetl_dagster.core.adapter import Connection
from openetl_dagster.core.query import Query
from openetl_dagster.core.target import Load
from openetl_dagster.sql.duckdb.embedded import holdable, workbench
from openetl_dagster.sql.duckdb.types import NUMBER_TEXT
from openetl_dagster.types.batches import Batches
from openetl_dagster.types.casting import cast_batch
from openetl_dagster.types.columns import is_number_text, select_fields

_FILE_NUMBER = pa.field("_openetl_file_number", pa.int32())


class Merge:
    """`load` is in the table's own names and types. `schema` is the whole table's, once the load has added to it."""

    def __init__(self, database: Path, load: Load, schema: pa.Schema) -> None:
        self._schema, self._load = schema, load
        self._target = DuckTarget(Connection(DuckConfig(path=str(database)), "table_insert", database.parent))
        self._held = pa.schema(holdable(field).remove_metadata() for field in schema)
        self._relation = self._create(load.table, self._held)
        # Numbers that are held as text are still compared by value.
        held = pa.schema(
            NUMBER_TEXT.with_name(field.name) if is_number_text(field) else self._held.field(field.name)
            for field in load.schema
        )
        self.staging = self._target.begin(
            replace(load, schema=held, frozen=False, owned=False, resumable=False, refuse=None, rejects=lambda: None)
        )

    def close(self) -> None:
        self._target.close()

    def files_concerned(self, table: StoredTable) -> set[str]:
        """Those with a row that the merge might read or change. Only their keys and times are read to tell."""
        session, load = self._target.session, self._load
        names = dict.fromkeys([*load.keys, *(one.field for one in conditions(load.scope))] or load.schema.names[:1])
        schema = select_fields(self._held, names).append(_FILE_NUMBER)
        numbered = (
            batch.append_column(_FILE_NUMBER, pa.repeat(number, batch.num_rows).cast(pa.int32()))
            for number, name in enumerate(table.files)
            for batch in table.rows(select_fields(self._schema, names), [name])
        )
        relation = self._create("_openetl_keys", schema)
        session.insert(relation, schema, numbered)
        concerned = self.staging.publication.concerns()
        rows = session.rows(f"SELECT DISTINCT {_FILE_NUMBER.name} FROM {relation} AS t WHERE {concerned}")
        return {table.files[number] for (number,) in rows}

    def add_existing(self, batches: Iterable[pa.RecordBatch]) -> int:
        return self._target.session.insert(self._relation, self._held, batches)

    def rows(self) -> Batches:
        query = Query(self._load.table, tuple(self._schema.names))
        with closing(read_rows(self._target.session, query, self._held, self._relation)) as batches:
            for batch in batches:
                yield cast_batch(batch, self._schema)

    def _create(self, table: str, schema: pa.Schema) -> str:
        session = self._target.session
        columns = ", ".join(
            f"{session.quote(field.name)} {session.type_sql(session.stored(field))}" for field in schema
        )
        return session.create_stage(table, columns, "session")


def count_repeats(table: StoredTable, keys: list[str]) -> int:
    schema = select_fields(table.schema(), keys)
    held = pa.schema(holdable(field).with_name(f"key{index}") for index, field in enumerate(schema))
    with workbench() as database:
        database.from_arrow(held.empty_table()).create("keys")
        for batch in table.rows(schema, table.files):
            database.from_arrow(cast_batch(batch, held)).insert_into("keys")
        repeats = f"SELECT 1 FROM keys GROUP BY {', '.join(held.names)} HAVING count(*) > 1"
        return int(database.execute(f"SELECT count(*) FROM ({repeats})").fetchall()[0][0])
