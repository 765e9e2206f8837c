"""What the shared SQL source and target need from DuckDB."""

import os
import re
import shutil
import string
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from openetl_dagster.adapters.databases.duckdb.rewriting import copy_database
from openetl_dagster.adapters.databases.duckdb.sequences import advance_sequences
from openetl_dagster.adapters.databases.erasing import FileSession
from openetl_dagster.adapters.databases.file_definitions import Entry
from openetl_dagster.core.source import TableSchema
from openetl_dagster.core.target import Load
from openetl_dagster.runtime.disk.atomic import replace_file
from openetl_dagster.runtime.threads import interruptible
from openetl_dagster.sql.duckdb import embedded, types
from openetl_dagster.sql.duckdb.dialect import DuckDialect
from openetl_dagster.sql.duckdb.errors import translated
from openetl_dagster.sql.duckdb.memory import STREAMING_MB, MemoryLimit, widest_chunk
from openetl_dagster.sql.ordering import parents_first
from openetl_dagster.sql.state import REJECTS
from openetl_dagster.sql.writer import Lifetime
from openetl_dagster.types.batches import bounded
from openetl_dagster.types.casting import cast_batch
from openetl_dagster.types.columns import INSTANTS, PADDED_NUMBER, family, is_number_text, type_name
from openetl_dagster.types.errors import AdapterError, ErrorCode

_MARK = "openetl:"
_REHEARSAL = "_openetl_rehearsal"
_UP_TO_COLUMNS = re.compile(r'^(?:"[^"]*"|[^"(])*')
# DuckDB keeps a key's index in memory, whatever the limit.
_INDEX_BYTES_A_ROW = 160
# So a larger table's key is only noted in the comments of its columns.
INDEXED_UP_TO_ROWS = 500_000
_KEY_NOTE = re.compile(r" ?openetl-key:(\d+)/\d+")
_NARROW_COLUMNS, _NARROW_ROW_BYTES = 32, 400
_BITMAP_KEYS = 2**27
_UPDATED_IN_MEMORY_BYTES = 32 * 2**20


class DuckSession(DuckDialect, FileSession):
    # Rows keep their order here, so the built-in number serves.
    arrival = "rowid"
    has_savepoints = False
    _staged_bytes = _reject_bytes = _most_columns = 0

    def __init__(self, file: Path, schema: str, *, read_only: bool, trace: Callable[[str], None] | None) -> None:
        self.file, self.schema, self.trace = file, schema, trace
        self.failure = ErrorCode.DOWNLOAD_FAILED if read_only else ErrorCode.UPLOAD_FAILED
        with self.translated():
            self.connection = embedded.connect(file, read_only=read_only)
        self.memory = MemoryLimit.of(file, is_open=self.is_shared())
        self.database = self.quote(self.scalar("SELECT current_database()"))

    def translated(self) -> AbstractContextManager[None]:
        return translated(self.file, self.failure)

    def close(self) -> None:
        self.connection.close()

    def is_shared(self) -> bool:
        return bool(self.scalar("FROM duckdb_connection_count()") > 1)

    def rewrite_file(self) -> None:
        if self.is_shared():
            raise AdapterError(f"{self.file.name} has another connection. Close it.", ErrorCode.CONNECTION_FAILED)
        file = self.file.resolve()
        folder = file.with_name(f".{file.name}.openetl-copy")
        indexed = "SELECT coalesce(sum(estimated_size * index_count), 0) FROM duckdb_tables()"
        self.memory.index_mb = 2 * self.scalar(indexed) * _INDEX_BYTES_A_ROW // 10**6
        self.allow_for(None)
        # The log of the old file must be empty, since it would be taken for that of the new one.
        self.execute("CHECKPOINT")
        try:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(0o700)
            copy_database(self, copy := folder / "copy.duckdb")
            # Where the system allows it, the old file stays open, so that no other program writes to it in between.
            if os.name != "posix":
                self.close()
            replace_file(file, copy)
        except OSError as error:
            raise AdapterError(f"Cannot write beside {file}: {error.strerror}.", self.failure) from error
        finally:
            self.close()
            shutil.rmtree(folder, ignore_errors=True)
        with self.translated():
            self.connection = embedded.connect(self.file)
        self.memory = MemoryLimit.of(self.file, is_open=False)
        # What a killed run has spilled.
        shutil.rmtree(f"{self.file}.tmp", ignore_errors=True)

    def rows(self, sql: str) -> list[tuple[Any, ...]]:
        self.note(sql)
        with self.translated():
            return interruptible(lambda: self.connection.execute(sql).fetchall(), self.connection.interrupt)

    def execute(self, sql: str) -> int:
        rows = self.rows(sql)
        return int(rows[0][0]) if rows else 0

    def rollback(self) -> None:
        # A commit that failed has rolled back already, and its error is the one to show.
        with suppress(duckdb.Error):
            self.connection.rollback()

    def fold_name(self, name: str) -> str:
        return name.encode().lower().decode()

    def relation(self, table: str) -> str:
        # With the database's name, which is the file's, or a schema of that name would be ambiguous.
        return f"{self.database}.{super().relation(table)}"

    def list_tables(self) -> list[str]:
        names = [name for (name,) in self.rows(f"SELECT table_name FROM duckdb_tables() WHERE {self._in()} ORDER BY 1")]
        keys = f"duckdb_constraints() WHERE {self._in()} AND constraint_type = 'FOREIGN KEY'"
        return parents_first(names, self.rows(f"SELECT table_name, referenced_table FROM {keys}"))

    def shape(self, table: str) -> TableSchema | None:
        if not (comments := self._column_comments(table)):
            return None
        noted = {int(found[1]): name for name, text in comments.items() if (found := _KEY_NOTE.search(text))}
        # A key that has lost a column is none.
        is_whole = all(f"/{len(noted)}" in comments[name] for name in noted.values())
        key = self._declared_key(table) or [noted[place] for place in sorted(noted) if is_whole]
        return TableSchema(self.query_shape(self.relation(table)).schema, tuple(key))

    def key_holds(self, table: str, shape: TableSchema) -> bool:
        # Nothing stops another program from breaking a key that is only noted.
        return not shape.primary_key or bool(self._declared_key(table)) or self.is_key(table, list(shape.primary_key))

    def _declared_key(self, table: str) -> list[str]:
        keys = self.rows(
            f"SELECT constraint_column_names FROM duckdb_constraints() WHERE {self._in(table)} "
            "AND constraint_type = 'PRIMARY KEY'"
        )
        return list(keys[0][0]) if keys else []

    def _column_comments(self, table: str) -> dict[str, str]:
        return dict(
            self.rows(
                f"SELECT column_name, coalesce(comment, '') FROM duckdb_columns() WHERE {self._in(table)} "
                "ORDER BY column_index"
            )
        )

    def _note_key(self, table: str, keys: list[str]) -> None:
        for name, old in self._column_comments(table).items():
            note = f" openetl-key:{keys.index(name) + 1}/{len(keys)}" if name in keys else ""
            if (new := (_KEY_NOTE.sub("", old) + note).strip()) != old:
                self.execute(f"COMMENT ON COLUMN {self.relation(table)}.{self.quote(name)} IS {self.literal(new)}")

    def query_shape(self, relation: str) -> TableSchema:
        with self.translated():
            columns = self.connection.execute(f"SELECT * FROM {relation} LIMIT 0").description
        return TableSchema(pa.schema([types.field_of(name, type_) for name, type_, *_ in columns]))

    def identity(self, table: str) -> str:
        return f"{self.file}/{self.fold_name(self.schema)}/{self.fold_name(table)}"

    def stored(self, field: pa.Field) -> pa.Field:
        with self.translated():
            return types.stored(field)

    def type_sql(self, field: pa.Field) -> str:
        return type_name(field)

    def prepare(self, load: Load, fields: list[pa.Field], tables: dict[str, tuple[str, str]]) -> None:
        self.execute(f"CREATE SCHEMA IF NOT EXISTS {self.database}.{self.quote(self.schema)}")
        for table, (columns, _) in tables.items():
            self.execute(f"CREATE TABLE IF NOT EXISTS {self.relation(table)} ({columns})")

    def create_stage(self, table: str, columns: str, lifetime: Lifetime) -> str:
        # Even a short-lived stage is a real table: that is compressed, and goes to disk as it grows.
        self.execute(f"CREATE OR REPLACE TABLE {self.relation(table)} ({columns})")
        return self.relation(table)

    def insert(self, relation: str, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> int:
        carried, rows = pa.schema(map(types.carrier, schema)), 0
        is_rejects = relation == self.relation(REJECTS)
        for batch in (piece for whole in batches for piece in bounded(whole)):
            (self.memory.rejects if is_rejects else self.memory.chunk).see(batch)
            self._limit_memory(self._rejects_memory(batch) if is_rejects else self._staging_memory(batch))
            with self.translated():
                # The transaction keeps whatever was registered in it, and a spent reader holds nothing.
                reader = pa.RecordBatchReader.from_batches(
                    carried, iter([cast_batch(cast_batch(batch, schema), carried)])
                )
                self.connection.register("_openetl_batch", reader)
            rows += self.execute(f"INSERT INTO {relation} ({self.names(schema.names)}) FROM _openetl_batch")
        # Only the commit comes after the rejects.
        if not is_rejects:
            self._limit_memory(embedded.MEMORY_LIMIT_MB)
        return rows

    def _rejects_memory(self, batch: pa.RecordBatch) -> int:
        """The commit also writes the load's own rows, and needs more for them unless they are few."""
        self._reject_bytes += batch.nbytes
        only_rejects = self._reject_bytes > _UPDATED_IN_MEMORY_BYTES > self._staged_bytes
        is_light = only_rejects and self._most_columns <= _NARROW_COLUMNS and not self.is_shared()
        return STREAMING_MB if is_light else embedded.MEMORY_LIMIT_MB

    def _staging_memory(self, batch: pa.RecordBatch) -> int:
        """DuckDB fills whatever it may with blocks that it has written already. Narrow rows need much less."""
        self._staged_bytes += batch.nbytes
        self._most_columns = max(self._most_columns, batch.num_columns)
        is_narrow = batch.num_columns <= _NARROW_COLUMNS and batch.nbytes <= batch.num_rows * _NARROW_ROW_BYTES
        is_long = self._staged_bytes > _UPDATED_IN_MEMORY_BYTES
        # A source in the same file shares the limit.
        is_alone = is_narrow and is_long and not self.is_shared()
        return embedded.MEMORY_LIMIT_MB // (2 if is_alone else 1)

    def _limit_memory(self, megabytes: int) -> None:
        if statement := self.memory.change_to(megabytes):
            self.execute(statement)

    @contextmanager
    def scanning(self, schema: pa.Schema) -> Iterator[None]:
        """For reading these columns of a table in any order, while nothing else works on the file."""
        is_flat = not any(family(field.type) in ("list", "nested") for field in schema)
        if is_flat and len(schema) <= _NARROW_COLUMNS:
            self._limit_memory(STREAMING_MB)
        try:
            yield
        finally:
            with suppress(AdapterError):
                self._limit_memory(embedded.MEMORY_LIMIT_MB)

    def allow_for(self, table: str | None) -> None:
        """Makes room for the widest rows of the table. None stands for a query or view, which may read any."""
        tables = "SELECT schema_name, table_name FROM duckdb_tables() WHERE "
        found = self.rows(tables + self._in(table)) if table else []
        for schema, name in found or self.rows(tables + "database_name = current_database()"):
            relation = ".".join([self.database, self.quote(schema), self.quote(name)])
            chunk = self.memory.rejects if name == REJECTS else self.memory.chunk
            chunk.bytes = max(chunk.bytes, widest_chunk(self.literal(relation), self.scalar))
        self._limit_memory(embedded.MEMORY_LIMIT_MB)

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
        """A copy, with the table's constraints."""
        copy = self.relation(_REHEARSAL)
        definition = self.scalar(f"SELECT sql FROM duckdb_tables() WHERE {self._in(table)}")
        indexes = self.rows(f"SELECT expressions FROM duckdb_indexes() WHERE {self._in(table)} AND is_unique")
        self.execute(f"DROP TABLE IF EXISTS {copy}")
        self.execute(f"CREATE TABLE {copy} {_UP_TO_COLUMNS.sub('', definition)}")
        self.execute(f"INSERT INTO {copy} FROM {self.relation(table)}")
        alter(_REHEARSAL)
        for number, (expressions,) in enumerate(indexes):
            self.execute(f"CREATE UNIQUE INDEX {_REHEARSAL}{number} ON {copy} ({expressions[1:-1]})")
        yield copy
        self.execute(f"DROP TABLE {copy}")

    def reserve(self, relations: list[str]) -> None:
        indexed = {
            self.relation(name)
            for (name,) in self.rows(f"SELECT table_name FROM duckdb_tables() WHERE {self._in()} AND index_count > 0")
        }
        rows = sum(self.scalar(f"SELECT count(*) FROM {relation}") for relation in relations)
        if not {*map(self.fold_name, indexed)} & {*map(self.fold_name, relations)}:
            rows = min(rows, INDEXED_UP_TO_ROWS) * (len(relations) == 1)
        self.memory.index_mb = rows * _INDEX_BYTES_A_ROW // 10**6
        self._limit_memory(embedded.MEMORY_LIMIT_MB)

    def widen(self, table: str, fields: list[pa.Field]) -> None:
        shape, names = self.shape(table), {field.name for field in fields}
        constrained = self.rows(
            f"SELECT unnest(constraint_column_names) FROM duckdb_constraints() WHERE {self._in(table)} "
            "AND constraint_type <> 'NOT NULL'"
        )
        assert shape is not None
        if names & {name for (name,) in constrained} or self._indexes(table):
            self._rebuild(table, fields, shape.primary_key)
            return
        for field in fields:
            self.execute(f"ALTER TABLE {self.relation(table)} ALTER {self.quote(field.name)} TYPE {type_name(field)}")

    def forget_deleted(self) -> None:
        # A new index would still count them until their deletion is committed.
        self.execute("COMMIT; BEGIN")

    def drop_key(self, table: str) -> None:
        self.execute(f"DELETE FROM {self.relation(table)}")
        self._note_key(table, [])
        self._rebuild(table, [], ())

    def add_key(self, table: str, keys: list[str]) -> None:
        shape = self.shape(table)
        # DuckDB cannot index these. The merge keeps keys unique all the same.
        if shape and not any(family(shape.schema.field(key).type) in ("interval", "list", "nested") for key in keys):
            if (self.count(table) or 0) <= INDEXED_UP_TO_ROWS:
                super().add_key(table, keys)
                return
            if not self.is_key(table, keys):
                message = f"DuckDB, {self.file.name}: a key would be NULL, or in the table twice."
                raise AdapterError(message, ErrorCode.VALIDATION_FAILED)
            self._note_key(table, keys)

    def is_key(self, table: str, keys: list[str]) -> bool:
        """Whether the rows bear it out."""
        relation, shape, first = self.relation(table), self.query_shape(self.relation(table)), self.quote(keys[0])
        if len(keys) == 1 and family(shape.schema.field(keys[0]).type) == "integer":
            ((low, high),) = self.rows(f"SELECT min({first}), max({first}) FROM {relation}")
            # A bit for each number takes far less time and memory than grouping.
            if low is not None and high - low < _BITMAP_KEYS:
                bits = f"bitstring_agg(({first}::HUGEINT - ({low:d}))::BIGINT, 0, {high - low:d})"
                return bool(self.scalar(f"SELECT bit_count({bits}) = count(*) FROM {relation}"))
        missing = " OR ".join(f"{self.quote(key)} IS NULL" for key in keys)
        groups = f"SELECT 1 FROM {self.relation(table)} GROUP BY {self.names(keys)}"
        return not self.rows(f"{groups} HAVING count(*) > 1 OR {missing} LIMIT 1")

    def _rebuild(self, table: str, fields: list[pa.Field], key: tuple[str, ...]) -> None:
        """DuckDB can drop no key, and change the type of no column under a constraint or beside an index."""
        relation, rebuilt = self.relation(table), self.relation("_openetl_rebuilt")
        where, changed = self._in(table), {field.name: type_name(field) for field in fields}
        constraints = self.rows(
            f"SELECT constraint_type, constraint_text, constraint_column_names FROM duckdb_constraints() WHERE {where}"
        )
        old_key: list[str] = next((names for kind, _, names in constraints if kind == "PRIMARY KEY"), [])
        columns = self.rows(
            f"SELECT column_name, data_type, column_default, is_nullable, comment FROM duckdb_columns() WHERE {where} "
            "ORDER BY column_index"
        )
        definitions = [
            f"{self.quote(name)} {changed.get(name, type_)}{f' DEFAULT ({default})' if default else ''}"
            + " NOT NULL" * (not nullable and name not in old_key)
            for name, type_, default, nullable, _ in columns
        ]
        definitions += [text for kind, text, _ in constraints if kind not in ("NOT NULL", "PRIMARY KEY")]
        attached, comment = [*self._indexes(table), *self._triggers(table)], self._comment(table)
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

    def _indexes(self, table: str) -> list[str]:
        return [sql for (sql,) in self.rows(f"SELECT sql FROM duckdb_indexes() WHERE {self._in(table)}")]

    def _triggers(self, table: str) -> list[str]:
        return [sql for (sql,) in self.rows(f"SELECT sql FROM duckdb_triggers() WHERE {self._in(table)}")]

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

    def exact(self, value: str, field: pa.Field) -> str:
        # Among intervals, a month equals 30 days.
        is_loose = family(field.type) in ("interval", "text") and not _is_number_in_text(field)
        return self.by_code_point(value) if is_loose else self.indexed_key(value, field)

    def indexed_key(self, value: str, field: pa.Field) -> str:
        # 1.5 and 1.50 are one number.
        return rf"regexp_replace({value}, '{PADDED_NUMBER}', '\1\2')" if _is_number_in_text(field) else value

    def comparable(self, field: pa.Field, *, ordered: bool) -> str:
        # Only a tracking column is compared in this form, and that holds whole numbers.
        if _is_number_in_text(field):
            return f"CAST({self.quote(field.name)} AS DECIMAL(38, 0))"
        return super().comparable(field, ordered=ordered)

    def advance_sequences(self, table: str, stage: str, columns: list[str]) -> None:
        advance_sequences(self, self._in(table), [self.relation(table), stage], columns)

    def definitions(self) -> tuple[list[Entry], dict[str, str]]:
        """A column that is dropped and added again moves to the end, and may get another default."""
        columns = self.rows(
            "SELECT table_name, column_name, concat_ws(' ', column_index, column_default) FROM duckdb_columns() "
            f"WHERE {self._in()}"
        )
        return columns, dict(self.rows(f"SELECT view_name, sql FROM duckdb_views() WHERE {self._in()}"))

    def differs(self, left: list[str], right: list[str]) -> str:
        return "(" + " OR ".join(f"{a} IS DISTINCT FROM {b}" for a, b in zip(left, right, strict=True)) + ")"

    def digest(self, values: list[str]) -> str:
        return f"md5_number(to_json([{', '.join(f'CAST({value} AS VARCHAR)' for value in values)}]))"

    def row_hash(self, fields: list[pa.Field]) -> str:
        # Its hash of a nested value ignores how the items are divided, and that of a wide number folds it in half.
        def is_plain(field: pa.Field) -> bool:
            kind = family(field.type)
            return kind in (*INSTANTS, "float", "boolean") or (kind == "decimal" and field.type.precision <= 18)

        values = [
            self.quote(field.name) if is_plain(field) else self.by_code_point(self.quote(field.name))
            for field in fields
        ]
        return f"hash(hash({', '.join(values)}))"

    def is_referenced(self, table: str) -> bool:
        name = self.literal(table.lower())
        return bool(self.rows(f"FROM duckdb_constraints() WHERE {self._in()} AND lower(referenced_table) = {name}"))

    def incarnation(self, table: str, *, create: bool = False) -> str:
        """A mark in the comments of the table and of its first column. Either is enough, so one can be rewritten."""
        first = next(iter(self._column_comments(table).items()))
        relation = self.relation(table)
        comments = {
            f"TABLE {relation}": self._comment(table),
            f"COLUMN {relation}.{self.quote(first[0])}": first[1],
        }
        found = re.search(rf"{_MARK}(\w+)", " ".join(comments.values()))
        mark = found[1] if found else uuid.uuid4().hex[:12]
        for place, comment in comments.items():
            if create and _MARK not in comment:
                self.execute(f"COMMENT ON {place} IS {self.literal(f'{comment} {_MARK}{mark}'.strip())}")
        return self.literal(mark)

    def _comment(self, table: str) -> str:
        rows = self.rows(f"SELECT comment FROM duckdb_tables() WHERE {self._in(table)}")
        return (rows and rows[0][0]) or ""

    def _in(self, table: str | None = None) -> str:
        names = {"schema_name": self.schema, **({"table_name": table} if table else {})}
        # DuckDB ignores the case of A to Z only.
        letters = f"'{string.ascii_uppercase}', '{string.ascii_lowercase}'"
        tests = [f"translate({key}, {letters}) = {self.literal(self.fold_name(name))}" for key, name in names.items()]
        return " AND ".join(["database_name = current_database()", *tests])


def _is_number_in_text(field: pa.Field) -> bool:
    return is_number_text(field) and type_name(field) == "VARCHAR"
