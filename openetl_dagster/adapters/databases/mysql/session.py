"""What the shared SQL source and target need from MySQL.

Every change of a definition commits here. So all such changes come before a publication touches the table's rows,
or wait until it has committed. A new table's state is committed first, and counts only once the stage has its name.
"""

import hashlib
import re
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import pyarrow as pa
from pymysql.constants import SERVER_STATUS

from openetl_dagster.adapters.databases.mysql import MySqlConfig, catalog, decoding, loading
from openetl_dagster.adapters.databases.mysql.client import Client
from openetl_dagster.adapters.databases.mysql.types import Column, holder
from openetl_dagster.core.adapter import Connection
from openetl_dagster.core.source import TableSchema
from openetl_dagster.core.state import Progress
from openetl_dagster.core.target import Load
from openetl_dagster.sql.ordering import parents_first
from openetl_dagster.sql.state import SqlStateStore
from openetl_dagster.sql.writer import Lifetime, Session
from openetl_dagster.types.columns import family, type_name
from openetl_dagster.types.errors import AdapterError, invalid_config

_MARK = re.compile(r"openetl:(\w+)")
_LOOKUP = "_openetl_lookup"
# As much of a text as even the shortest type lets an index hold.
_PREFIX = 63
# InnoDB's limits, less room for the columns that are not text.
_KEY_BYTES, _ROW_BYTES, _OTHER_BYTES = 3072, 65000, 32
# A row must also fit half a page. A value can leave the page only if its type allows more than 255 bytes.
_PAGE_BYTES, _ALWAYS_IN_PAGE, _POINTER_BYTES = 8000, 255, 41
_SHORTENED = {"longtext": "varchar", "json": "varchar", "longblob": "varbinary"}
# Counting a larger table on every run would cost more than a small sync.
_COUNTED_UP_TO_BYTES = 2**28


class MySqlSession(Client, Session):
    arrival_type = "bigint NOT NULL AUTO_INCREMENT UNIQUE"
    has_hash_joins = False
    text_type = "longtext"
    name_type = incarnation_type = "varchar(255)"

    def __init__(self, connection: Connection[MySqlConfig], *, writes: bool) -> None:
        super().__init__(connection, writes=writes)
        self._resumable = False
        self._locks: set[str] = set()
        # Stages that go when the publication has committed, and those that go however the run ends.
        self._spent: set[str] = set()
        self._scratch: set[str] = set()
        # A table that is yet to get its name: that name, its stage and its mark.
        self._unborn: tuple[str, str, str] | None = None

    def close(self) -> None:
        with suppress(AdapterError):
            if self._scratch:
                self.rollback()
                self.run(f"DROP TABLE IF EXISTS {', '.join(self._scratch)}")
        super().close()

    def execute(self, sql: str) -> int:
        return int(self.run(sql).rowcount)

    def define(self, sql: str) -> None:
        """Commits, as MySQL must, and goes on in a new transaction if there was one."""
        was_open = self._in_transaction
        self.run(sql)
        if was_open:
            self.run("BEGIN")

    @property
    def _in_transaction(self) -> bool:
        return bool(self.driver.server_status & SERVER_STATUS.SERVER_STATUS_IN_TRANS)

    def fold_name(self, name: str) -> str:
        return self.fit_name(name).lower() if self.folds_tables else self.fit_name(name)

    def fold_column(self, name: str) -> str:
        return name.lower()

    def pairs(self, rows: list[tuple[str, str]], alias: str, names: tuple[str, str]) -> str:
        selects = [f"SELECT {self.literal(a)} AS {names[0]}, {self.literal(b)} AS {names[1]}" for a, b in rows]
        return f"({' UNION ALL '.join(selects)}) AS {alias}"

    def list_tables(self) -> list[str]:
        tables = self.rows(f"SHOW FULL TABLES FROM {self.quote(self.schema)}")
        references = self.rows(
            "SELECT table_name, referenced_table_name FROM information_schema.key_column_usage "
            f"WHERE table_schema = {self.literal(self.schema)} AND referenced_table_schema = table_schema"
        )
        names = sorted(name for name, kind in tables if kind in ("BASE TABLE", "SYSTEM VERSIONED"))
        return parents_first(names, references)

    def shape(self, table: str) -> TableSchema | None:
        unborn = self._unborn and self._unborn[0] == table and self._unborn[1]
        return catalog.table_shape(self, unborn or self.relation(table))

    def query_shape(self, relation: str) -> TableSchema:
        return catalog.query_shape(self, relation)

    def about(self, table: str, what: str) -> Any:
        """A column of information_schema.tables."""
        place = f"table_schema = {self.literal(self.schema)} AND table_name = {self.literal(self.fold_name(table))}"
        rows = self.rows(f"SELECT {what} FROM information_schema.tables WHERE {place}")
        return rows[0][0] if rows else None

    def identity(self, table: str) -> str:
        server = self.scalar("SELECT CONCAT_WS('/', @@hostname, @@port, @@datadir)")
        return f"mysql/{server}/{self.fold_name(self.schema)}/{self.fold_name(table)}"

    def try_lock(self, table: str) -> bool:
        name = f"'openetl {hashlib.sha256(self.identity(table).encode()).hexdigest()[:48]}'"
        # A session gets its own lock again, and behind a proxy that session may be another run's too.
        if self.rows(f"SELECT GET_LOCK({name}, 0) FROM DUAL WHERE IS_FREE_LOCK({name})") == [(1,)]:
            self._locks.add(name)
        return name in self._locks

    def _check_locks(self) -> None:
        if not all(self.scalar(f"SELECT IS_USED_LOCK({name}) = CONNECTION_ID()") for name in self._locks):
            raise invalid_config(
                "This run's lock in MySQL is gone, so a proxy has moved it to another session. Nothing was published. "
                "Connect to MySQL directly, or through a proxy that keeps each client on one session."
            )

    def stored(self, field: pa.Field) -> pa.Field:
        return self._field(holder(field, is_mariadb=self.is_mariadb), field.name)

    def storing(self, load: Load, existing: TableSchema | None) -> Callable[[pa.Field], pa.Field]:
        """A key's text needs a length, and the lengths of a key and of a row are limited."""
        named = existing.primary_key if existing else load.table_key
        keys = {self.fit_name(key).lower() for key in named}
        columns = {self.fit_name(field.name).lower(): Column.of(self.stored(field)) for field in load.schema}
        varying = {name: 4 * column.sizes[0] for name, column in columns.items() if column.base.startswith("var")}
        is_wide = sum(varying.values()) + _OTHER_BYTES * len(columns) + _KEY_BYTES > _ROW_BYTES
        is_crowded = sum(_in_page(column, is_key=name in keys) for name, column in columns.items()) > _PAGE_BYTES
        fits = all(columns[key].base not in _SHORTENED for key in keys & columns.keys()) and (
            sum(varying.get(key, _OTHER_BYTES) for key in keys) <= _KEY_BYTES
        )
        loose = [key for key in keys if key in varying or (key in columns and columns[key].base in _SHORTENED)]
        share = (_KEY_BYTES - _OTHER_BYTES * (len(keys) - len(loose))) // 4 // max(len(loose), 1)

        def stored(field: pa.Field) -> pa.Field:
            column = Column.of(self.stored(field))
            if self.fit_name(field.name).lower() in keys:
                if column.base in _SHORTENED:
                    mark = "json" if column.base == "json" else column.mark
                    column = Column(_SHORTENED[column.base], (share,), mark=mark)
                elif column.base.startswith("var") and not fits:
                    column = replace(column, sizes=(min(column.sizes[0], share),))
            elif (
                column.base.startswith("var")
                and not column.mark
                and (is_wide or (is_crowded and _in_page(column, is_key=False) > _POINTER_BYTES))
            ):
                column = Column("longtext" if column.base == "varchar" else "longblob")
            return self._field(column, field.name)

        return stored

    def _field(self, column: Column, name: str) -> pa.Field:
        is_text = column.base in ("varchar", "longtext") or (column.base == "json" and self.is_mariadb)
        return replace(column, collation=self.collation * is_text).field(self.fit_name(name))

    def type_sql(self, field: pa.Field) -> str:
        """A stage has the table's collations, so that each one's index serves a join with the other."""
        column = Column.of(field).plain()
        collation = f" COLLATE {column.collation}" if column.collation and column.base != "json" else ""
        comment = f" COMMENT 'openetl:{column.mark}'" if column.mark else ""
        # Or the server might give it the time of each update.
        return column.sql + collation + " NULL" * (column.base == "timestamp") + comment

    def prepare(self, load: Load, fields: list[pa.Field], tables: dict[str, tuple[str, str]]) -> None:
        self._resumable, schema = load.resumable, self.quote(self.schema)
        engine = self.about(load.table, "COALESCE(engine, 'a view')")
        if engine and not self.rows(
            f"SELECT 1 FROM information_schema.engines WHERE engine = {self.literal(engine)} AND transactions = 'YES'"
        ):
            raise invalid_config(
                f"{load.table} is {engine}, so a failed load could not be undone. Use an InnoDB table."
            )
        if not self.rows(f"SELECT 1 FROM information_schema.schemata WHERE schema_name = {self.literal(self.schema)}"):
            self.run(f"CREATE DATABASE IF NOT EXISTS {schema} CHARACTER SET utf8mb4")
        self.run(f"USE {schema}")
        for table, (columns, key) in tables.items():
            if not self.about(table, "1"):
                self.run(f"CREATE TABLE IF NOT EXISTS {self._table(table, f'{columns}, PRIMARY KEY ({key})')}")

    def _table(self, table: str, columns: str) -> str:
        return f"{self.relation(table)} ({columns}) ENGINE = InnoDB ROW_FORMAT = DYNAMIC COLLATE {self.collation}"

    def create_stage(self, table: str, columns: str, lifetime: Lifetime) -> str:
        # Never temporary: MySQL lets a statement name such a table only once.
        relation = self.relation(table)
        self._spent.discard(relation)
        if lifetime == "session" or not self._resumable:
            self._scratch.add(relation)
        self.define(f"DROP TABLE IF EXISTS {relation}")
        self.define(f"CREATE TABLE {self._table(table, columns)}")
        return relation

    def insert(self, relation: str, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> int:
        return loading.load(self, relation, schema, batches)

    def set_default(self, stage: str, column: str, number: int) -> None:
        self.define(f"ALTER TABLE {stage} ALTER COLUMN {column} SET DEFAULT {number:d}")

    def index(self, stage: str, keys: list[pa.Field]) -> None:
        if any(row[2] == _LOOKUP for row in self.rows(f"SHOW KEYS FROM {stage}")):
            return
        longest, parts = _KEY_BYTES // 4 // len(keys), []
        for key in keys:
            column = Column.of(key).plain()
            size = column.sizes[0] if column.base.startswith("var") else _PREFIX
            has_length = column.base.startswith("var") or column.base.endswith(("text", "blob", "json"))
            parts.append(self.quote(key.name) + f"({min(size, longest)})" * has_length)
        self.define(f"ALTER TABLE {stage} ADD INDEX {_LOOKUP} ({', '.join(parts)})")

    def analyze(self, relation: str) -> None:
        self.define(f"ANALYZE TABLE {relation}")

    def drop(self, stage: str) -> None:
        if self._in_transaction:
            self._spent.add(stage)
        else:
            self.run(f"DROP TABLE {stage}")

    def start_publishing(self, existing: str | None) -> None:
        if existing and not _MARK.search(comment := self.about(existing, "table_comment")):
            marked = f"{comment} openetl:{uuid.uuid4().hex[:12]}".strip()
            self.define(f"ALTER TABLE {self.relation(existing)} COMMENT = {self.driver.escape(marked)}")

    def create_from(self, stage: str, table: str, keys: list[str], extra_columns: list[str]) -> None:
        mark = uuid.uuid4().hex[:12]
        changes = [*(f"DROP COLUMN {name}" for name in extra_columns), f"COMMENT = 'openetl:{mark}'"]
        changes += [f"ADD PRIMARY KEY ({self.names(keys)})"] if keys else []
        self.define(f"ALTER TABLE {stage} {', '.join(changes)}")
        self._unborn = table, stage, mark

    def finish_publishing(self) -> None:
        self._check_locks()
        self.run("COMMIT")
        if self._unborn:
            self.run(f"RENAME TABLE {self._unborn[1]} TO {self.relation(self._unborn[0])}")
        spent, self._unborn, self._spent, self._scratch = self._spent | self._scratch, None, set(), set()
        # The load is done. The next one drops what is left.
        with suppress(AdapterError):
            if spent:
                self.run(f"DROP TABLE IF EXISTS {', '.join(spent)}")

    def rollback(self) -> None:
        self._spent.clear()
        super().rollback()

    def incarnation(self, table: str, *, create: bool = False) -> str:
        """A mark at the end of the table's comment."""
        if self._unborn and self._unborn[0] == table:
            return self.literal(self._unborn[2])
        if create:
            self.start_publishing(table)
        found = _MARK.search(self.about(table, "table_comment") or "")
        return self.literal(found[1] if found else "")

    # A publication that failed has changed the columns all the same, so these two skip what is done.

    def add_column(self, table: str, field: pa.Field) -> None:
        if field.name not in self._columns(table):
            self._forget_progress(table, field.name)
            self.define(f"ALTER TABLE {self.relation(table)} ADD COLUMN {self.definition(field)}")

    def _forget_progress(self, table: str, column: str) -> None:
        """If a dropped column is put back and the load then fails, the next run must still know to fill it."""
        books = SqlStateStore(self, table)
        states = books.states()
        reset = {
            name: state.model_copy(update={"progress": Progress(identity=state.progress.identity)})
            for name, state in states.items()
            if state.progress and column in map(self.fit_name, state.columns)
        }
        if reset:
            books.save_states(states | reset)

    def widen(self, table: str, fields: list[pa.Field]) -> None:
        have = self._columns(table)
        fields = [field for field in fields if type_name(field) != type_name(have[field.name])]
        # A FLOAT would become a text of only six digits.
        floats = [f"MODIFY {self.quote(f.name)} double" for f in fields if Column.of(have[f.name]).base == "float"]
        for changes in filter(None, (floats, [f"MODIFY {self.definition(field)}" for field in fields])):
            self.define(f"ALTER TABLE {self.relation(table)} {', '.join(changes)}")

    def _columns(self, table: str) -> dict[str, pa.Field]:
        shape = self.shape(table)
        return {field.name: field for field in shape.schema} if shape else {}

    def computed_columns(self, table: str, *, updating: bool) -> set[str]:
        described = self.rows(f"SHOW COLUMNS FROM {self.relation(table)}")
        return {name for name, *_, extra in described if re.search("VIRTUAL|STORED|PERSISTENT", extra or "")}

    def cast_text(self, value: str) -> str:
        return f"CAST({value} AS CHAR)"

    def as_text(self, field: pa.Field) -> str:
        name, kind = self.quote(field.name), family(field.type)
        if kind == "binary":
            return rf"CONCAT('\\x', LOWER(HEX({name})))"
        text = self.cast_text(decoding.expression(name, field) if kind == "float" else name)
        return f"CONCAT({text}, '+00:00')" if kind == "timestamptz" else text

    def as_instant(self, text: str) -> str:
        offset = f"REGEXP_SUBSTR(SUBSTRING({text}, 12), '[+-][0-9:]+$')"
        bare = f"CONCAT(LEFT({text}, 11), REGEXP_REPLACE(SUBSTRING({text}, 12), '[Z+-].*', ''))"
        local = f"CAST(REPLACE({bare}, 'T', ' ') AS DATETIME(6))"
        digits = f"RPAD(REPLACE(COALESCE(NULLIF({offset}, ''), '+'), ':', ''), 5, '0')"
        minutes = f"(SUBSTRING({digits}, 2, 2) * 60 + RIGHT({digits}, 2)) * IF(LEFT({digits}, 1) = '-', -1, 1)"
        return f"({local} - INTERVAL ({minutes}) MINUTE)"

    def exact(self, value: str, field: pa.Field) -> str:
        kind = family(field.type)
        if kind in ("text", "json", "uuid"):
            return f"CAST(CAST({value} AS CHAR) AS BINARY)"
        return f"CAST({value} AS BINARY)" if kind == "binary" else decoding.expression(value, field)

    def delete_from(self, relation: str, alias: str) -> str:
        return f"DELETE {alias} FROM {relation} AS {alias}"

    def update_from(self, table: str, stage: str, names: list[str]) -> str:
        return f"UPDATE {table} AS t, {stage} AS s SET {', '.join(f't.{name} = s.{name}' for name in names)}"

    def differs(self, left: list[str], right: list[str]) -> str:
        return "NOT (" + " AND ".join(f"{a} <=> {b}" for a, b in zip(left, right, strict=True)) + ")"

    def digest(self, values: list[str]) -> str:
        # Each value on its own, since a text longer than max_allowed_packet would become NULL.
        each = ", ".join(f"COALESCE(SHA2({value}, 256), '-')" for value in values)
        return f"CAST(SHA2(CONCAT({each}), 256) AS BINARY(64))"

    def row_hash(self, fields: list[pa.Field]) -> str:
        values = [f"CAST({self.exact(self.quote(field.name), field)} AS BINARY)" for field in fields]
        row = ", ".join(f"COALESCE(LENGTH({value}), -1), {value}" for value in values)
        # A row that is longer than max_allowed_packet becomes NULL, and must then count as different.
        digest = f"COALESCE(SHA2(CONCAT_WS(',', {row}), 256), SHA2(UUID(), 256))"
        return f"CAST(CONV(LEFT({digest}, 15), 16, 10) AS SIGNED)"

    def is_referenced(self, table: str) -> bool:
        return bool(
            self.rows(
                "SELECT 1 FROM information_schema.key_column_usage WHERE referenced_table_schema = "
                f"{self.literal(self.schema)} AND referenced_table_name = {self.literal(self.fold_name(table))} LIMIT 1"
            )
        )

    def count(self, table: str) -> int | None:
        return super().count(table) if (self.about(table, "data_length") or 0) <= _COUNTED_UP_TO_BYTES else None


def _in_page(column: Column, *, is_key: bool) -> int:
    """The most bytes that the column takes of its row's page."""
    if column.base in _SHORTENED:
        return _KEY_BYTES if is_key else _POINTER_BYTES
    if not column.base.startswith("var"):
        return _OTHER_BYTES
    size = column.sizes[0] * (4 if column.base == "varchar" else 1)
    return size + 2 if is_key or size <= _ALWAYS_IN_PAGE else _POINTER_BYTES
