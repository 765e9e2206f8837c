"""What the shared SQL source and target need from DuckDB."""

import re
import string
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from openetl_dagster.adapters.databases.duckdb import types
from openetl_dagster.adapters.databases.session import Lifetime, Session
from openetl_dagster.core import embedded
from openetl_dagster.core.casting import cast_batch
from openetl_dagster.core.errors import AdapterError, ErrorCode
from openetl_dagster.core.prefetch import interruptible
from openetl_dagster.core.source import Shape
from openetl_dagster.core.target import Load
from openetl_dagster.core.types import type_name

_MARK = "openetl:"
_REHEARSAL = "_openetl_rehearsal"
_UP_TO_COLUMNS = re.compile(r'^(?:"[^"]*"|[^"(])*')
# DuckDB keeps a key's index in memory, whatever the limit.
_INDEX_BYTES_A_ROW = 160


class DuckSession(embedded.DuckDialect, Session):
    # Rows keep their order here, so the built-in number serves.
    arrival = "rowid"
    has_savepoints = False

    def __init__(self, file: Path, schema: str, *, read_only: bool, trace: Callable[[str], None] | None) -> None:
        self.file, self.schema, self.trace = file, schema, trace
        self.failure = ErrorCode.DOWNLOAD_FAILED if read_only else ErrorCode.UPLOAD_FAILED
        with self.translated():
            self.connection = embedded.connect(file, read_only=read_only)
        self.database = self.quote(self.scalar("SELECT current_database()"))

    @contextmanager
    def translated(self) -> Iterator[None]:
        try:
            yield
        except duckdb.Error as error:
            text, code = str(error).partition("\n")[0], self.failure
            if "set lock on file" in text or "different configuration" in text:
                text, code = "another program has the file open. Close it there", ErrorCode.CONNECTION_FAILED
            elif isinstance(error, duckdb.DataError | duckdb.IntegrityError | duckdb.TransactionException):
                # These quote the offending value.
                text, code = re.sub(r""":? ?["'].*["']|: .*\d.*$""", "", text), ErrorCode.VALIDATION_FAILED
            raise AdapterError(f"DuckDB, {self.file.name}: {text.rstrip('.')}.", code, cause=error) from None

    def close(self) -> None:
        self.connection.close()

    def rows(self, sql: str) -> list[tuple[Any, ...]]:
        self.note(sql)
        with self.translated():
            return interruptible(lambda: self.connection.execute(sql).fetchall(), self.connection.interrupt)

    def execute(self, sql: str) -> int:
        rows = self.rows(sql)
        return int(rows[0][0]) if rows else 0

    def rollback(self) -> None:
        # A commit that failed has rolled back already.
        with suppress(duckdb.TransactionException):
            self.connection.rollback()

    def fold_name(self, name: str) -> str:
        return name.encode().lower().decode()

    def relation(self, table: str) -> str:
        # With the database's name, which is the file's, or a schema of that name would be ambiguous.
        return f"{self.database}.{super().relation(table)}"

    def list_tables(self) -> list[str]:
        return [name for (name,) in self.rows(f"SELECT table_name FROM duckdb_tables() WHERE {self._in()} ORDER BY 1")]

    def shape(self, table: str) -> Shape | None:
        if not self.rows(f"SELECT 1 FROM duckdb_columns() WHERE {self._in(table)} LIMIT 1"):
            return None
        key = self.rows(
            f"SELECT constraint_column_names FROM duckdb_constraints() WHERE {self._in(table)} "
            "AND constraint_type = 'PRIMARY KEY'"
        )
        return Shape(self.query_shape(self.relation(table)).schema, tuple(key[0][0]) if key else ())

    def query_shape(self, relation: str) -> Shape:
        with self.translated():
            columns = self.connection.execute(f"SELECT * FROM {relation} LIMIT 0").description
        return Shape(pa.schema([types.field_of(name, type_) for name, type_, *_ in columns]))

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
        for batch in batches:
            with self.translated():
                self.connection.register("_openetl_batch", cast_batch(cast_batch(batch, schema), carried))
            rows += self.execute(f"INSERT INTO {relation} ({self.names(schema.names)}) FROM _openetl_batch")
        return rows

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """DuckDB has no savepoints, so each attempt is a transaction of its own."""
        self.execute("BEGIN")
        try:
            yield
        except AdapterError:
            self.execute("ROLLBACK")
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
        rows = sum(self.scalar(f"SELECT count(*) FROM {relation}") for relation in relations)
        self.execute(f"SET memory_limit = '{embedded.MEMORY_LIMIT_MB + rows * _INDEX_BYTES_A_ROW // 10**6}MB'")

    def widen(self, table: str, fields: list[pa.Field]) -> None:
        """DuckDB cannot change the type of a key, nor of any column of an indexed table, so the table is rebuilt."""
        relation, old = self.relation(table), self.shape(table)
        assert old is not None
        indexes = self.rows(f"SELECT sql FROM duckdb_indexes() WHERE {self._in(table)}")
        comment = self._comment(table)
        casts = ", ".join(f"CAST({self.quote(f.name)} AS {type_name(f)}) AS {self.quote(f.name)}" for f in fields)
        rebuilt = self.relation("_openetl_widened")
        self.reserve([relation])
        self.execute(f"CREATE TABLE {rebuilt} AS SELECT * REPLACE ({casts}) FROM {relation}")
        self.execute(f"DROP TABLE {relation}; ALTER TABLE {rebuilt} RENAME TO {self.quote(table)}")
        if old.primary_key:
            self.execute(f"ALTER TABLE {relation} ADD PRIMARY KEY ({self.names(old.primary_key)})")
        for (statement,) in indexes:
            self.execute(statement)
        self.execute(f"COMMENT ON TABLE {relation} IS {self.literal(comment)}")

    def differs(self, left: list[str], right: list[str]) -> str:
        return "(" + " OR ".join(f"{a} IS DISTINCT FROM {b}" for a, b in zip(left, right, strict=True)) + ")"

    def digest(self, values: list[str]) -> str:
        return f"md5_number(to_json([{', '.join(f'CAST({value} AS VARCHAR)' for value in values)}]))"

    def is_referenced(self, table: str) -> bool:
        name = self.literal(table.lower())
        return bool(self.rows(f"FROM duckdb_constraints() WHERE {self._in()} AND lower(referenced_table) = {name}"))

    def incarnation(self, table: str, *, create: bool = False) -> str:
        """A mark at the end of the table's comment."""
        comment = self._comment(table)
        if found := re.search(rf"{_MARK}(\w+)", comment):
            return self.literal(found[1])
        mark = uuid.uuid4().hex[:12]
        if create:
            marked = f"{comment} {_MARK}{mark}".strip()
            self.execute(f"COMMENT ON TABLE {self.relation(table)} IS {self.literal(marked)}")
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
