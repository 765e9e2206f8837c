"""Loading and merging in a DuckDB file, within a memory limit."""

import re
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

import duckdb
import pyarrow as pa

from openetl_dagster.core.load import Load
from openetl_dagster.sql.commit import Transactional
from openetl_dagster.sql.duckdb import embedded, types
from openetl_dagster.sql.duckdb.memory import STREAMING_MB
from openetl_dagster.sql.duckdb.reader import KEY_NOTE, NARROW_COLUMNS, DuckReader
from openetl_dagster.sql.state import REJECTS
from openetl_dagster.sql.writer import Lifetime
from openetl_dagster.types.batches import bounded
from openetl_dagster.types.casting import cast_batch
from openetl_dagster.types.columns import family, type_name
from openetl_dagster.types.errors import AdapterError, validation_failed

_ID_PREFIX = "openetl:"
_REHEARSAL = "_openetl_rehearsal"
_UP_TO_COLUMNS = re.compile(r'^(?:"[^"]*"|[^"(])*')
# DuckDB keeps a key's index in memory, whatever the limit.
INDEX_BYTES_A_ROW = 160
INDEXED_UP_TO_ROWS = 500_000
_NARROW_ROW_BYTES = 400
_UPDATED_IN_MEMORY_BYTES = 32 * 2**20


class DuckWriter(DuckReader, Transactional):
    # DuckDB keeps rows in the order of their inserts, so the built-in row number serves.
    arrival = "rowid"
    has_savepoints = False
    _staged_bytes = _reject_bytes = _most_columns = 0

    def rollback(self) -> None:
        # A commit that failed has rolled back already, and its error is the one to show.
        with suppress(duckdb.Error):
            self.connection.rollback()

    def finish_commit(self) -> None:
        super().finish_commit()
        self._staged_bytes = self._reject_bytes = self._most_columns = 0

    def _note_key(self, table: str, keys: list[str]) -> None:
        for name, old in self._column_comments(table).items():
            note = f" openetl-key:{keys.index(name) + 1}/{len(keys)}" if name in keys else ""
            if (new := (KEY_NOTE.sub("", old) + note).strip()) != old:
                self.execute(f"COMMENT ON COLUMN {self.relation(table)}.{self.quote(name)} IS {self.literal(new)}")

    def stored(self, field: pa.Field) -> pa.Field:
        with self.translated():
            return types.stored(field)

    def prepare(self, load: Load, fields: list[pa.Field], tables: dict[str, tuple[str, str]]) -> None:
        self.execute(f"CREATE SCHEMA IF NOT EXISTS {self.database}.{self.quote(self.schema)}")
        for table, (columns, _) in tables.items():
            self.execute(f"CREATE TABLE IF NOT EXISTS {self.relation(table)} ({columns})")

    def create_stage(self, table: str, columns: str, lifetime: Lifetime, *, durable: bool = False) -> str:
        # Even a short-lived stage is a real table, since a real table is compressed and goes to disk as it grows.
        self.execute(f"CREATE OR REPLACE TABLE {self.relation(table)} ({columns})")
        return self.relation(table)

    def insert(self, relation: str, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> int:
        carried, rows = pa.schema(map(types.transfer_field, schema)), 0
        is_rejects = relation == self.relation(REJECTS)
        for batch in (piece for whole in batches for piece in bounded(whole)):
            (self.memory.rejects if is_rejects else self.memory.chunk).measure(batch)
            self._limit_memory(self._rejects_memory(batch) if is_rejects else self._staging_memory(batch))
            with self.translated():
                # The transaction keeps each registered object alive. Unlike a batch, a spent reader holds no memory.
                pieces = iter([cast_batch(cast_batch(batch, schema), carried)])
                self.connection.register("_openetl_batch", pa.RecordBatchReader.from_batches(carried, pieces))
            rows += self.execute(f"INSERT INTO {relation} ({self.names(schema.names)}) FROM _openetl_batch")
        # Only the commit follows the rejects, so it keeps the limit that was chosen for them.
        if not is_rejects:
            self._limit_memory()
        return rows

    def _rejects_memory(self, batch: pa.RecordBatch) -> int:
        """The memory limit while rejects are written. It can be low only if the load has few rows of its own."""
        self._reject_bytes += batch.nbytes
        only_rejects = self._reject_bytes > _UPDATED_IN_MEMORY_BYTES > self._staged_bytes
        is_light = only_rejects and self._most_columns <= NARROW_COLUMNS and not self.is_shared()
        return STREAMING_MB if is_light else embedded.MEMORY_LIMIT_MB

    def _staging_memory(self, batch: pa.RecordBatch) -> int:
        """The memory limit while rows are staged. It is lower for narrow rows, or DuckDB would only cache more."""
        self._staged_bytes += batch.nbytes
        self._most_columns = max(self._most_columns, batch.num_columns)
        is_narrow = batch.num_columns <= NARROW_COLUMNS and batch.nbytes <= batch.num_rows * _NARROW_ROW_BYTES
        is_long = self._staged_bytes > _UPDATED_IN_MEMORY_BYTES
        # A source in the same file shares the limit.
        is_alone = is_narrow and is_long and not self.is_shared()
        return embedded.MEMORY_LIMIT_MB // (2 if is_alone else 1)

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """DuckDB has no savepoints, so each attempt is a transaction of its own."""
        self.execute("BEGIN")
        try:
            yield
        except AdapterError:
            self.rollback()
            raise
        self.execute("COMMIT")

    @contextmanager
    def rehearsal(self, table: str, alter: Callable[[str], None]) -> Iterator[str]:
        """DuckDB has no savepoints, so the rehearsal runs on a copy of the table with the same constraints."""
        copy = self.relation(_REHEARSAL)
        definition = self.scalar(f"SELECT sql FROM duckdb_tables() WHERE {self.in_catalog(table)}")
        indexes = self.rows(f"SELECT expressions FROM duckdb_indexes() WHERE {self.in_catalog(table)} AND is_unique")
        self.execute(f"DROP TABLE IF EXISTS {copy}")
        self.execute(f"CREATE TABLE {copy} {_UP_TO_COLUMNS.sub('', definition)}")
        self.execute(f"INSERT INTO {copy} FROM {self.relation(table)}")
        alter(_REHEARSAL)
        for number, (expressions,) in enumerate(indexes):
            self.execute(f"CREATE UNIQUE INDEX {_REHEARSAL}{number} ON {copy} ({expressions[1:-1]})")
        yield copy
        self.execute(f"DROP TABLE {copy}")

    def reserve(self, relations: list[str]) -> None:
        found = self.rows(f"SELECT table_name FROM duckdb_tables() WHERE {self.in_catalog()} AND index_count > 0")
        indexed = {self.fold_name(self.relation(name)) for (name,) in found}
        rows = sum(self.scalar(f"SELECT count(*) FROM {relation}") for relation in relations)
        if indexed.isdisjoint(map(self.fold_name, relations)):
            rows = min(rows, INDEXED_UP_TO_ROWS) * (len(relations) == 1)
        self.memory.index_mb[relations[0]] = rows * INDEX_BYTES_A_ROW // 10**6
        self._limit_memory()

    def widen(self, table: str, fields: list[pa.Field]) -> None:
        schema, names = self.table_schema(table), {field.name for field in fields}
        constraints = f"duckdb_constraints() WHERE {self.in_catalog(table)} AND constraint_type <> 'NOT NULL'"
        constrained = self.rows(f"SELECT unnest(constraint_column_names) FROM {constraints}")
        assert schema is not None
        if names & {name for (name,) in constrained} or self._statements(table, "indexes"):
            self._rebuild(table, fields, schema.primary_key)
            return
        for field in fields:
            self.execute(f"ALTER TABLE {self.relation(table)} ALTER {self.quote(field.name)} TYPE {type_name(field)}")

    def forget_deleted(self) -> None:
        # A new index would count the deleted rows until their deletion is committed.
        self.execute("COMMIT; BEGIN")

    def drop_key(self, table: str) -> None:
        self.execute(f"DELETE FROM {self.relation(table)}")
        self._note_key(table, [])
        self._rebuild(table, [], ())

    def add_key(self, table: str, keys: list[str]) -> None:
        schema = self.table_schema(table)
        # DuckDB cannot index these types. The merge keeps the keys unique without an index.
        if schema and not any(family(schema.columns.field(key).type) in ("interval", "list", "nested") for key in keys):
            if (self.count(table) or 0) <= INDEXED_UP_TO_ROWS:
                super().add_key(table, keys)
                return
            if not self.is_key(table, keys):
                message = f"DuckDB, {self.file.name}: a key would be NULL, or in the table twice."
                raise validation_failed(message)
            self._note_key(table, keys)

    def _rebuild(self, table: str, fields: list[pa.Field], key: tuple[str, ...]) -> None:
        """Copies the table, since DuckDB cannot drop a key, or change the type of a constrained or indexed column."""
        relation, rebuilt = self.relation(table), self.relation("_openetl_rebuilt")
        where, changed = self.in_catalog(table), {field.name: type_name(field) for field in fields}
        described = "constraint_type, constraint_text, constraint_column_names"
        constraints = self.rows(f"SELECT {described} FROM duckdb_constraints() WHERE {where}")
        old_key: list[str] = next((names for kind, _, names in constraints if kind == "PRIMARY KEY"), [])
        details = "column_name, data_type, column_default, is_nullable, comment"
        columns = self.rows(f"SELECT {details} FROM duckdb_columns() WHERE {where} ORDER BY column_index")
        definitions = [
            f"{self.quote(name)} {changed.get(name, type_)}{f' DEFAULT ({default})' if default else ''}"
            + " NOT NULL" * (not nullable and name not in old_key)
            for name, type_, default, nullable, _ in columns
        ]
        definitions += [text for kind, text, _ in constraints if kind not in ("NOT NULL", "PRIMARY KEY")]
        attached, comment = self._statements(table, "indexes", "triggers"), self._comment(table)
        self.reserve([relation])
        self.execute(f"CREATE TABLE {rebuilt} ({', '.join(definitions)}); INSERT INTO {rebuilt} FROM {relation}")
        self.execute(f"DROP TABLE {relation}; ALTER TABLE {rebuilt} RENAME TO {self.quote(table)}")
        self.execute(f"COMMENT ON TABLE {relation} IS {self.literal(comment)}")
        for name, *_, note in columns:
            if note:
                self.execute(f"COMMENT ON COLUMN {relation}.{self.quote(name)} IS {self.literal(note)}")
        if key and old_key:
            super().add_key(table, list(key))
        for statement in attached:
            self.execute(statement)

    def _statements(self, table: str, *kinds: str) -> list[str]:
        """The statements that create the table's indexes or triggers."""
        where = self.in_catalog(table)
        return [sql for kind in kinds for (sql,) in self.rows(f"SELECT sql FROM duckdb_{kind}() WHERE {where}")]

    def update(self, table: str, relation: str, stage: str, names: list[str], which: str) -> int:
        if self._staged_bytes < _UPDATED_IN_MEMORY_BYTES or self.is_referenced(table):
            return super().update(table, relation, stage, names, which)
        # An UPDATE holds all new values in memory, while inserted rows go to disk.
        changed, new = self.relation("_openetl_changed"), ", ".join(f"s.{n} AS {n}" for n in map(self.quote, names))
        rows = f"SELECT t.rowid AS _openetl_place, t.* REPLACE ({new}) FROM {relation} AS t, {stage} AS s WHERE {which}"
        self.execute(f"SET preserve_insertion_order = false; CREATE TABLE {changed} AS {rows}")
        self.execute(f"DELETE FROM {relation} WHERE rowid IN (SELECT _openetl_place FROM {changed})")
        count = self.execute(f"INSERT INTO {relation} SELECT * EXCLUDE (_openetl_place) FROM {changed}")
        self.execute(f"DROP TABLE {changed}; RESET preserve_insertion_order")
        return count

    def is_referenced(self, table: str) -> bool:
        points_here = f"lower(referenced_table) = {self.literal(table.lower())}"
        return bool(self.rows(f"FROM duckdb_constraints() WHERE {self.in_catalog()} AND {points_here}"))

    def table_id(self, table: str, *, create: bool = False) -> str:
        """The id is kept in the comments of both the table and its first column, so a user can overwrite either."""
        relation, (first, note) = self.relation(table), next(iter(self._column_comments(table).items()))
        comments = {f"TABLE {relation}": self._comment(table), f"COLUMN {relation}.{self.quote(first)}": note}
        found = re.search(rf"{_ID_PREFIX}(\w+)", " ".join(comments.values()))
        table_id = found[1] if found else uuid.uuid4().hex[:12]
        for place, comment in comments.items():
            if create and _ID_PREFIX not in comment:
                self.execute(f"COMMENT ON {place} IS {self.literal(f'{comment} {_ID_PREFIX}{table_id}'.strip())}")
        return self.literal(table_id)

    def _comment(self, table: str) -> str:
        rows = self.rows(f"SELECT comment FROM duckdb_tables() WHERE {self.in_catalog(table)}")
        return (rows and rows[0][0]) or ""
