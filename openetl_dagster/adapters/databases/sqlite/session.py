"""What the shared SQL source and target need from SQLite."""

import re
import sqlite3
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import pyarrow as pa

from openetl_dagster.adapters.databases.erasing import FileSession
from openetl_dagster.adapters.databases.file_definitions import Entry
from openetl_dagster.adapters.databases.sqlite import SqliteConfig, types, values
from openetl_dagster.adapters.databases.sqlite.client import Client
from openetl_dagster.adapters.databases.sqlite.survey import observe
from openetl_dagster.core.adapter import Connection
from openetl_dagster.core.source import TableSchema
from openetl_dagster.core.target import Load
from openetl_dagster.sql.ordering import parents_first
from openetl_dagster.sql.writer import Lifetime
from openetl_dagster.types.bad_rows import convert
from openetl_dagster.types.casting import cast_batch
from openetl_dagster.types.columns import INSTANTS, family, find_column, type_name
from openetl_dagster.types.errors import AdapterError, ErrorCode, invalid_config

_MARK = "_openetl_mark_"
_KEEPS_ROWIDS = "_openetl_rowids_"
_PLAIN_DECLARATION = re.compile(r"(?!ANY$)\w+( ?\([\d, ]+\))?", re.IGNORECASE)
_INSERTED_ROWS = 8192
# A function takes at most 127.
_ARGUMENTS = 100
_TIMES = (*INSTANTS, "time")
_STRICT_SINCE = (3, 37)
_STRICT_TYPES = {"boolean": "INTEGER", "integer": "INTEGER", "float": "REAL", "binary": "BLOB"}


class SqliteSession(Client, FileSession):
    schema = "main"
    arrival = "_rowid_"
    has_hash_joins = False
    text_type = name_type = incarnation_type = "TEXT"

    def __init__(self, connection: Connection[SqliteConfig], *, writes: bool) -> None:
        super().__init__(connection, writes=writes)
        self._resumable = False
        self._defaults: dict[str, dict[str, str]] = {}
        # The columns of a key with a time in it, which someone else's table may spell in any way.
        self._loose_key: set[str] = set()
        self._indexed: dict[str, list[pa.Field]] = {}
        self._skipping_triggers: list[str] = []

    def rollback(self) -> None:
        with self.translated():
            self.driver.rollback()

    def rewrite_file(self) -> None:
        # VACUUM numbers the rows of a table anew unless it has an index, and other programs may go by those numbers.
        plain = "type = 'table' AND rootpage > 0 AND name NOT GLOB 'sqlite_*'"
        indexed = "SELECT tbl_name FROM sqlite_master WHERE type = 'index'"
        self.execute("BEGIN IMMEDIATE")
        for (table,) in self.rows(f"SELECT name FROM sqlite_master WHERE {plain} AND name NOT IN ({indexed})"):
            self.execute(f"CREATE INDEX main.{_KEEPS_ROWIDS}{uuid.uuid4().hex} ON {self.quote(table)} (0 + 0) WHERE 0")
        if self.shape("sqlite_stat4"):
            # These statistics hold samples of indexed values.
            self.execute("DELETE FROM sqlite_stat4")
        self.execute("COMMIT")
        self.execute("VACUUM")
        self.execute("BEGIN IMMEDIATE")
        for (index,) in self.rows(f"SELECT name FROM sqlite_master WHERE name GLOB '{_KEEPS_ROWIDS}*'"):
            self.execute(f"DROP INDEX main.{self.quote(index)}")
        self.execute("COMMIT")
        if self.scalar("PRAGMA wal_checkpoint(TRUNCATE)"):
            message = f"Another program is still reading the old rows of {self.file.name}."
            raise AdapterError(message, ErrorCode.CONNECTION_FAILED)

    def definitions(self) -> tuple[list[Entry], dict[str, str]]:
        """A column that is dropped and added again moves to the end, and a rebuilt table starts on another page."""
        tables = "(SELECT * FROM sqlite_master WHERE type = 'table' AND rootpage > 0) AS m"
        # Only the table's SQL has a generated column's expression.
        about = "c.cid || ' ' || c.type || ' ' || iif(c.hidden, m.sql, coalesce(c.dflt_value, ''))"
        entries = self.rows(
            f"SELECT m.name, c.name, {about} FROM {tables}, pragma_table_xinfo(m.name) AS c "
            f"UNION ALL SELECT name, '', CAST(rootpage AS TEXT) FROM {tables}"
        )
        return entries, dict(self.rows("SELECT name, sql FROM sqlite_master WHERE type = 'view'"))

    def fold_name(self, name: str) -> str:
        return name.encode().lower().decode()

    def pairs(self, rows: list[tuple[str, str]], alias: str, names: tuple[str, str]) -> str:
        listed = ", ".join(f"({self.literal(first)}, {self.literal(second)})" for first, second in rows)
        return f"(SELECT column1 AS {names[0]}, column2 AS {names[1]} FROM (VALUES {listed})) AS {alias}"

    def list_tables(self) -> list[str]:
        # The tables behind a full-text or other virtual table are named after it.
        inner = (
            "SELECT 1 FROM sqlite_master AS v WHERE v.sql LIKE 'CREATE VIRTUAL%' AND instr(t.name, v.name || '_') = 1"
        )
        shadow = f"t.sql LIKE 'CREATE TABLE ''%' AND EXISTS ({inner})"
        found = f"FROM sqlite_master AS t WHERE type = 'table' AND name NOT GLOB 'sqlite_*' AND NOT ({shadow})"
        keys = "sqlite_master AS m, pragma_foreign_key_list(m.name) AS k WHERE m.type = 'table'"
        references = self.rows(f'SELECT m.name, k."table" FROM {keys}')
        return parents_first([name for (name,) in self.rows(f"SELECT name {found} ORDER BY 1")], references)

    def shape(self, table: str) -> TableSchema | None:
        return self._declared(table, "main")

    def query_shape(self, relation: str) -> TableSchema:
        # Only a view tells which types its columns were declared with.
        self.execute("DROP VIEW IF EXISTS temp._openetl_query")
        self.execute(f"CREATE TEMP VIEW _openetl_query AS SELECT * FROM {relation}")
        shape = self._declared("_openetl_query", "temp")
        assert shape is not None
        return shape

    def _declared(self, table: str, schema: str) -> TableSchema | None:
        rows = self.rows(
            f"SELECT name, type, pk FROM pragma_table_xinfo({self.literal(table)}, '{schema}') WHERE hidden <> 1"
        )
        key = tuple(name for name, _, place in sorted(rows, key=lambda row: row[2]) if place)
        return (
            TableSchema(pa.schema(types.declared_field(name, type_) for name, type_, _ in rows), key) if rows else None
        )

    def identity(self, table: str) -> str:
        return f"{self.file}/{self.fold_name(table)}"

    def stored(self, field: pa.Field) -> pa.Field:
        return types.stored(field)

    def storing(self, load: Load, existing: TableSchema | None) -> Callable[[pa.Field], pa.Field]:
        """A column of someone else's that is declared as nothing definite takes values as they come."""
        is_strict = sqlite3.sqlite_version_info >= _STRICT_SINCE and self.rows(
            f"SELECT 1 FROM pragma_table_list({self.literal(load.table)}) WHERE schema = 'main' AND strict"
        )

        def stored(field: pa.Field) -> pa.Field:
            own = types.stored(field)
            name = existing and find_column(existing.schema.names, field.name)
            if is_strict and not name:
                return types.declared_field(field.name, _STRICT_TYPES.get(family(own.type), "TEXT"))
            if load.owned or not existing or not name:
                return own
            have = existing.schema.field(name)
            is_open = family(have.type) == "null" or (
                types.column_affinity(have) == "NUMERIC" and family(have.type) not in ("decimal", "boolean", "date")
            )
            return own.with_metadata(have.metadata) if is_open else own

        return stored

    def type_sql(self, field: pa.Field) -> str:
        declared = type_name(field)
        return declared if _PLAIN_DECLARATION.fullmatch(declared) else types.affinity(declared)

    def prepare(self, load: Load, fields: list[pa.Field], tables: dict[str, tuple[str, str]]) -> None:
        self._resumable, self._loose_key, self._indexed = load.resumable, set(), {}
        triggers = f"{self._attached(load.table)} AND type = 'trigger' AND sql LIKE '%RAISE%IGNORE%'"
        self._skipping_triggers = [name for (name,) in self.rows(f"SELECT name {triggers}")]
        if not load.owned and (existing := self.shape(load.table)):
            keys = {*load.renamed(pa.schema(fields)).keys, *(existing.primary_key if load.clears else ())}
            if any(field.name in keys and family(field.type) in _TIMES for field in fields):
                self._loose_key = keys
        for table, (columns, key) in tables.items():
            self.execute(f"CREATE TABLE IF NOT EXISTS {self.relation(table)} ({columns}, PRIMARY KEY ({key}))")

    def create_stage(self, table: str, columns: str, lifetime: Lifetime) -> str:
        # Outside the file where possible, so that other programs can use it until the publication.
        lasting = self._resumable and lifetime != "session"
        relation = self.relation(table) if lasting else f'"temp".{self.quote(table)}'
        self.execute(f"CREATE TABLE {relation} ({columns})")
        return relation

    def set_default(self, stage: str, column: str, number: int) -> None:
        self._defaults[stage] = {column: f"{number:d}"}

    def insert(self, relation: str, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> int:
        given = {**dict.fromkeys(schema.names, "?"), **self._defaults.get(relation, {})}
        sql, count = f"INSERT INTO {relation} ({self.names(given)}) VALUES ({', '.join(given.values())})", 0

        def stored(rows: pa.RecordBatch) -> list[list[Any]]:
            return list(map(values.from_arrow, cast_batch(rows, schema).columns, schema))

        for batch in batches:
            for start in range(0, batch.num_rows, _INSERTED_ROWS):
                columns = convert(batch.slice(start, _INSERTED_ROWS), stored)
                count += self.wait_for(sql, partial(self.driver.executemany, sql, zip(*columns, strict=True))).rowcount
        return count

    def index(self, stage: str, keys: list[pa.Field]) -> None:
        self._indexed[stage] = keys
        schema, _, table = stage.partition(".")
        names = ", ".join(self.indexed_key(self.quote(key.name), key) for key in keys)
        self.execute(f'CREATE INDEX IF NOT EXISTS {schema}.{table[:-1]}_lookup" ON {table} ({names})')

    @contextmanager
    def rehearsal(self, table: str, alter: Callable[[str], None]) -> Iterator[str]:
        """SQLite makes no index of its own on a loose key, and each of the many attempts searches by it."""
        with super().rehearsal(table, alter) as relation:
            if self._loose_key and self._indexed:
                for stage, keys in list(self._indexed.items()):
                    self.index(stage, keys)
                whole = max(self._indexed.values(), key=len)
                names = ", ".join(self.indexed_key(self.quote(key.name), key) for key in whole)
                self.execute(f"CREATE INDEX main._openetl_rehearsal ON {self.quote(table)} ({names})")
            yield relation

    def start_publishing(self, existing: str | None) -> None:
        # SQLite waits for another writer only when a transaction asks for the lock at its start.
        self.execute("COMMIT")
        self.execute("BEGIN IMMEDIATE")

    def create_from(self, stage: str, table: str, keys: list[str], extra_columns: list[str]) -> None:
        """A key cannot be added to a table, so the rows are copied."""
        schema, _, name = stage.replace('"', "").partition(".")
        shape = self._declared(name, schema)
        assert shape is not None
        fields = [field for field in shape.schema if field.name not in extra_columns]
        self._create(table, fields, keys)
        self.execute(f"INSERT INTO {self.relation(table)} SELECT {self.names(f.name for f in fields)} FROM {stage}")
        self.drop(stage)

    def _create(self, table: str, fields: list[pa.Field], keys: Iterable[str]) -> None:
        parts = [self.definition(field) + " NOT NULL" * (field.name in keys) for field in fields]
        parts += [f"PRIMARY KEY ({self.names(keys)})"] if keys else []
        self.execute(f"CREATE TABLE {self.relation(table)} ({', '.join(parts)})")

    def widen(self, table: str, fields: list[pa.Field]) -> None:
        """SQLite cannot change a type, so the table is rebuilt, with each value spelled as its new type spells it."""
        if self.is_referenced(table):
            raise invalid_config(
                f'Other tables point at {table}, so "{fields[0].name}" cannot be widened. Do it by hand.'
            )
        old, relation, wider = self.shape(table), self.relation(table), {field.name: field for field in fields}
        assert old is not None
        attached = self.rows(f"SELECT sql {self._attached(table)} AND type IN ('index', 'trigger') AND sql NOT NULL")
        seen = observe(self, old, relation).schema
        new = [wider.get(field.name, field) for field in old.schema]
        self._create("_openetl_widened", new, old.primary_key)
        # The columns that stay must arrive as they are.
        kept = [name for name in seen.names if name not in wider]
        self.execute(f"CREATE TEMP TABLE _openetl_values (place INTEGER PRIMARY KEY, {self._numbered(fields)})")
        changed = pa.schema([pa.field("place", pa.int64()), *(seen.field(name) for name in wider)])
        numbered = pa.schema([changed[0], *(field.with_name(f"v{n}") for n, field in enumerate(fields))])
        with closing(self.stream(f"SELECT _rowid_, {self.names(wider)} FROM {relation}", changed, 65536)) as batches:
            self.insert("temp._openetl_values", numbered, batches)
        picked = [*(f"t.{self.quote(name)}" for name in kept), *(f"w.{name}" for name in numbered.names[1:])]
        self.execute(
            f"INSERT INTO _openetl_widened ({self.names([*kept, *wider])}) SELECT {', '.join(picked)} "
            f"FROM {relation} AS t JOIN temp._openetl_values AS w ON w.place = t._rowid_"
        )
        # Otherwise the renaming would fail on each view of the table.
        self.execute("PRAGMA legacy_alter_table = ON")
        self.drop("temp._openetl_values")
        self.drop(relation)
        self.adopt("_openetl_widened", table)
        for (statement,) in attached:
            self.execute(statement)

    def _numbered(self, fields: list[pa.Field]) -> str:
        return ", ".join(f"v{number} {self.type_sql(field)}" for number, field in enumerate(fields))

    def as_text(self, field: pa.Field) -> str:
        return f"openetl_text({self.quote(field.name)})"

    def as_instant(self, text: str) -> str:
        return f"openetl_instant({text})"

    def exact(self, value: str, field: pa.Field) -> str:
        value = self.indexed_key(value, field)
        return f"{value} COLLATE BINARY" if family(field.type) == "text" else value

    def indexed_key(self, value: str, field: pa.Field) -> str:
        if field.name not in self._loose_key:
            return value
        # The rest of the key is hidden from the table's index, or each row would search all times of its group.
        return self.ranked(value, field) if family(field.type) in _TIMES else f"coalesce({value}, NULL)"

    def insert_into(self, table: str, relation: str) -> str:
        return f"INSERT {self._or_abort(table)}INTO {relation}"

    def update(self, table: str, relation: str, stage: str, names: list[str], which: str) -> int:
        statement = self.update_from(self._or_abort(table) + relation, stage, list(map(self.quote, names)))
        return self.change(f"{statement} WHERE {which}", f"FROM {relation} AS t, {stage} AS s WHERE {which}")

    def change(self, statement: str, rows: str, *, adds: bool = False) -> int:
        """A trigger can skip a row with RAISE(IGNORE), which shows only in the count."""
        if not self._skipping_triggers:
            return self.execute(statement)
        wanted, done = self.scalar(f"SELECT count(*) {rows}"), self.execute(statement)
        if done < wanted:
            raise AdapterError(
                f"SQLite, {self.file.name}: a trigger skips rows with RAISE(IGNORE), so the table would differ from "
                f"the source. Change the trigger ({', '.join(self._skipping_triggers)}), or leave those rows out.",
                ErrorCode.VALIDATION_FAILED,
            )
        return done

    def _or_abort(self, table: str) -> str:
        """A table's own conflict clause would drop rows. Only then is it overruled, as those of triggers are too."""
        has_clause = self.rows(f"SELECT 1 {self._attached(table)} AND type = 'table' AND sql LIKE '%CONFLICT%'")
        return "OR ABORT " if has_clause else ""

    def computed_columns(self, table: str, *, updating: bool) -> set[str]:
        rows = self.rows(f"SELECT name FROM pragma_table_xinfo({self.literal(table)}, 'main') WHERE hidden IN (2, 3)")
        return {name for (name,) in rows}

    def differs(self, left: list[str], right: list[str]) -> str:
        return f"({', '.join(left)}) IS NOT ({', '.join(right)})"

    def digest(self, values: list[str]) -> str:
        groups = [values[start : start + _ARGUMENTS] for start in range(0, len(values), _ARGUMENTS)]
        calls = [f"openetl_digest({', '.join(group)})" for group in groups]
        return calls[0] if len(calls) == 1 else self.digest(calls)

    def row_hash(self, fields: list[pa.Field]) -> str:
        # A longer number would make the sum overflow.
        return f"openetl_crc32({self.digest([self.quote(field.name) for field in fields])})"

    def is_referenced(self, table: str) -> bool:
        keys = "sqlite_master AS m, pragma_foreign_key_list(m.name) AS k WHERE m.type = 'table'"
        return bool(self.rows(f'SELECT 1 FROM {keys} AND k."table" = {self.literal(table)} COLLATE NOCASE LIMIT 1'))

    def incarnation(self, table: str, *, create: bool = False) -> str:
        """The name of an index that holds no rows, since a table has no comment."""
        if found := self.rows(f"SELECT name {self._attached(table)} AND name GLOB '{_MARK}*'"):
            return self.literal(found[0][0])
        mark = _MARK + uuid.uuid4().hex[:12]
        if create:
            self.execute(f"CREATE INDEX main.{mark} ON {self.quote(table)} (0 + 0) WHERE 0")
        return self.literal(mark)

    def _attached(self, table: str) -> str:
        return f"FROM sqlite_master WHERE tbl_name = {self.literal(table)} COLLATE NOCASE"
