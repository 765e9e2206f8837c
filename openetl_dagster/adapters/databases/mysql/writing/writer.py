"""Loading and merging in MySQL, where every DDL statement commits."""

import hashlib
import re
import uuid
from collections.abc import Callable, Iterable
from dataclasses import replace

import pyarrow as pa
from pymysql.constants import SERVER_STATUS

from openetl_dagster.adapters.databases.mysql import MySqlConfig
from openetl_dagster.adapters.databases.mysql.reader import MySqlReader
from openetl_dagster.adapters.databases.mysql.types import MySqlType, target_type
from openetl_dagster.adapters.databases.mysql.writing import loading
from openetl_dagster.core.adapter import Connection
from openetl_dagster.core.load import Load
from openetl_dagster.core.source import TableSchema
from openetl_dagster.core.state import Progress
from openetl_dagster.sql.commit import DdlThenDml
from openetl_dagster.sql.state import SqlStateStore
from openetl_dagster.types.columns import type_name
from openetl_dagster.types.errors import invalid_config

_TABLE_ID = re.compile(r"openetl:(\w+)")
_LOOKUP = "_openetl_lookup"
# The longest index prefix that every text type allows.
_PREFIX = 63
# InnoDB's limits, less room for the columns that are not text.
_KEY_BYTES, _ROW_BYTES, _OTHER_BYTES = 3072, 65000, 32
# A row must also fit half a page. A value can leave the page only if its type allows more than 255 bytes.
_PAGE_BYTES, _ALWAYS_IN_PAGE, _POINTER_BYTES = 8000, 255, 41
_SHORTENED = {"longtext": "varchar", "json": "varchar", "longblob": "varbinary"}
# Counting a larger table on every run would cost more than a small sync.
_COUNTED_UP_TO_BYTES = 2**28


class MySqlWriter(MySqlReader, DdlThenDml):
    arrival_type = "bigint NOT NULL AUTO_INCREMENT UNIQUE"
    has_hash_joins = False
    name_type = table_id_type = "varchar(255)"

    def __init__(self, connection: Connection[MySqlConfig]) -> None:
        MySqlReader.__init__(self, connection, writes=True)
        DdlThenDml.__init__(self)
        self._locks: set[str] = set()
        # The ids of the tables in `new_tables`.
        self._new_ids: dict[str, str] = {}

    def close(self) -> None:
        self.drop_temporary_stages()
        super().close()

    def table_schema(self, table: str) -> TableSchema | None:
        return self.relation_schema(self.new_tables.get(table) or self.relation(table))

    @property
    def in_transaction(self) -> bool:
        return bool(self.driver.server_status & SERVER_STATUS.SERVER_STATUS_IN_TRANS)

    def try_lock(self, table: str) -> bool:
        name = f"'openetl {hashlib.sha256(self.address(table).encode()).hexdigest()[:48]}'"
        # GET_LOCK succeeds if the session has the lock already, and behind a proxy another run may share the session.
        if self.rows(f"SELECT GET_LOCK({name}, 0) FROM DUAL WHERE IS_FREE_LOCK({name})") == [(1,)]:
            self._locks.add(name)
        return name in self._locks

    def stored(self, field: pa.Field) -> pa.Field:
        return self._field(target_type(field, is_mariadb=self.is_mariadb), field.name)

    def storing(self, load: Load, existing: TableSchema | None) -> Callable[[pa.Field], pa.Field]:
        """Sizes the text columns: a key column needs a length, and InnoDB limits the size of a key and of a row."""
        named = existing.primary_key if existing else load.primary_key
        keys = {self.fit_name(key).lower() for key in named}
        columns = {self.fit_name(field.name).lower(): MySqlType.of(self.stored(field)) for field in load.schema}
        varying = {name: 4 * column.sizes[0] for name, column in columns.items() if column.base.startswith("var")}
        is_wide = sum(varying.values()) + _OTHER_BYTES * len(columns) + _KEY_BYTES > _ROW_BYTES
        is_crowded = sum(_in_page(column, is_key=name in keys) for name, column in columns.items()) > _PAGE_BYTES
        has_lengths = all(columns[key].base not in _SHORTENED for key in keys & columns.keys())
        fits = has_lengths and sum(varying.get(key, _OTHER_BYTES) for key in keys) <= _KEY_BYTES
        loose = [key for key in keys if key in varying or (key in columns and columns[key].base in _SHORTENED)]
        share = (_KEY_BYTES - _OTHER_BYTES * (len(keys) - len(loose))) // 4 // max(len(loose), 1)

        def stored(field: pa.Field) -> pa.Field:
            column = MySqlType.of(self.stored(field))
            leaves_the_row = is_wide or (is_crowded and _in_page(column, is_key=False) > _POINTER_BYTES)
            if self.fit_name(field.name).lower() in keys:
                if column.base in _SHORTENED:
                    mark = "json" if column.base == "json" else column.mark
                    column = MySqlType(_SHORTENED[column.base], (share,), mark=mark)
                elif column.base.startswith("var") and not fits:
                    column = replace(column, sizes=(min(column.sizes[0], share),))
            elif column.base.startswith("var") and not column.mark and leaves_the_row:
                column = MySqlType("longtext" if column.base == "varchar" else "longblob")
            return self._field(column, field.name)

        return stored

    def _field(self, column: MySqlType, name: str) -> pa.Field:
        is_text = column.base in ("varchar", "longtext") or (column.base == "json" and self.is_mariadb)
        return replace(column, collation=self.collation * is_text).field(self.fit_name(name))

    def type_sql(self, field: pa.Field) -> str:
        """A stage gets the table's collations, so that a join between the two can use an index."""
        column = MySqlType.of(field).plain()
        collation = f" COLLATE {column.collation}" if column.collation and column.base != "json" else ""
        comment = f" COMMENT 'openetl:{column.mark}'" if column.mark else ""
        # Without NULL, the server might set a TIMESTAMP to the time of each update.
        return column.sql + collation + " NULL" * (column.base == "timestamp") + comment

    def prepare(self, load: Load, fields: list[pa.Field], tables: dict[str, tuple[str, str]]) -> None:
        schema = self.quote(self.schema)
        engine = self.table_info(load.table, "COALESCE(engine, 'a view')")
        transactional = "SELECT 1 FROM information_schema.engines WHERE transactions = 'YES'"
        if engine and not self.rows(f"{transactional} AND engine = {self.literal(engine)}"):
            message = f"{load.table} is {engine}, so a failed load could not be undone. Use an InnoDB table."
            raise invalid_config(message)
        if not self.rows(f"SELECT 1 FROM information_schema.schemata WHERE schema_name = {self.literal(self.schema)}"):
            self.run(f"CREATE DATABASE IF NOT EXISTS {schema} CHARACTER SET utf8mb4")
        self.run(f"USE {schema}")
        for table, (columns, key) in tables.items():
            if not self.table_info(table, "1"):
                self.run(f"CREATE TABLE IF NOT EXISTS {self._table(table, f'{columns}, PRIMARY KEY ({key})')}")

    def _table(self, table: str, columns: str) -> str:
        return f"{self.relation(table)} ({columns}) ENGINE = InnoDB ROW_FORMAT = DYNAMIC COLLATE {self.collation}"

    def create_table(self, table: str, columns: str) -> None:
        # The stage is never a temporary table, since a statement may name such a table only once.
        self.define(f"CREATE TABLE {self._table(table, columns)}")

    def insert(self, relation: str, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> int:
        return loading.load(self, relation, schema, batches)

    def index(self, stage: str, keys: list[pa.Field]) -> None:
        if any(row[2] == _LOOKUP for row in self.rows(f"SHOW KEYS FROM {stage}")):
            return
        longest, parts = _KEY_BYTES // 4 // len(keys), []
        for key in keys:
            column = MySqlType.of(key).plain()
            size = column.sizes[0] if column.base.startswith("var") else _PREFIX
            has_length = column.base.startswith("var") or column.base.endswith(("text", "blob", "json"))
            parts.append(self.quote(key.name) + f"({min(size, longest)})" * has_length)
        self.define(f"ALTER TABLE {stage} ADD INDEX {_LOOKUP} ({', '.join(parts)})")

    def analyze(self, relation: str) -> None:
        self.define(f"ANALYZE TABLE {relation}")

    def start_commit(self, existing: list[str]) -> None:
        for table in existing:
            self._give_id(table)

    def create_from(self, stage: str, table: str, keys: list[str], extra_columns: list[str]) -> None:
        if table in self.new_tables:
            # A commit that failed has done this already.
            return
        self._new_ids[table] = uuid.uuid4().hex[:12]
        changes = [*(f"DROP COLUMN {name}" for name in extra_columns), f"COMMENT = 'openetl:{self._new_ids[table]}'"]
        changes += [f"ADD PRIMARY KEY ({self.names(keys)})"] if keys else []
        self.define(f"ALTER TABLE {stage} {', '.join(changes)}")
        self.new_tables[table] = stage

    def finish_commit(self) -> None:
        if not all(self.scalar(f"SELECT IS_USED_LOCK({name}) = CONNECTION_ID()") for name in self._locks):
            raise invalid_config(
                "This run's lock in MySQL is gone, so a proxy has moved it to another session. Nothing was published. "
                "Connect to MySQL directly, or through a proxy that keeps each client on one session."
            )
        super().finish_commit()

    def rename_new_tables(self) -> None:
        renames = (f"{stage} TO {self.relation(name)}" for name, stage in self.new_tables.items())
        self.run(f"RENAME TABLE {', '.join(renames)}")

    def table_id(self, table: str, *, create: bool = False) -> str:
        """The id is kept at the end of the table's comment."""
        if table in self.new_tables:
            return self.literal(self._new_ids[table])
        if create:
            self._give_id(table)
        found = _TABLE_ID.search(self.table_info(table, "table_comment") or "")
        return self.literal(found[1] if found else "")

    def _give_id(self, table: str) -> None:
        if not _TABLE_ID.search(comment := self.table_info(table, "table_comment")):
            marked = f"{comment} openetl:{uuid.uuid4().hex[:12]}".strip()
            self.define(f"ALTER TABLE {self.relation(table)} COMMENT = {self.driver.escape(marked)}")

    # DDL is not undone when a commit fails, so `add_column` and `widen` skip what is done already.

    def add_column(self, table: str, field: pa.Field) -> None:
        if field.name not in self._columns(table):
            self._forget_progress(table, field.name)
            self.define(f"ALTER TABLE {self.relation(table)} ADD COLUMN {self.definition(field)}")

    def _forget_progress(self, table: str, column: str) -> None:
        """If a dropped column is put back and the load then fails, the next run must still know to fill it."""
        store = SqlStateStore(self, table)
        states = store.states()
        reset = {
            name: state.model_copy(update={"progress": Progress(identity=state.progress.identity)})
            for name, state in states.items()
            if state.progress and column in map(self.fit_name, state.columns)
        }
        if reset:
            store.write_states(states | reset)

    def widen(self, table: str, fields: list[pa.Field]) -> None:
        have = self._columns(table)
        fields = [field for field in fields if type_name(field) != type_name(have[field.name])]
        # A FLOAT would become a text of only six digits.
        floats = [f"MODIFY {self.quote(f.name)} double" for f in fields if MySqlType.of(have[f.name]).base == "float"]
        for changes in filter(None, (floats, [f"MODIFY {self.definition(field)}" for field in fields])):
            self.define(f"ALTER TABLE {self.relation(table)} {', '.join(changes)}")

    def _columns(self, table: str) -> dict[str, pa.Field]:
        schema = self.table_schema(table)
        return {field.name: field for field in schema.columns} if schema else {}

    def computed_columns(self, table: str, *, updating: bool) -> set[str]:
        described = self.rows(f"SHOW COLUMNS FROM {self.relation(table)}")
        return {name for name, *_, extra in described if re.search("VIRTUAL|STORED|PERSISTENT", extra or "")}

    def is_referenced(self, table: str) -> bool:
        schema, name = self.literal(self.schema), self.literal(self.fold_name(table))
        points_here = f"referenced_table_schema = {schema} AND referenced_table_name = {name}"
        return bool(self.rows(f"SELECT 1 FROM information_schema.key_column_usage WHERE {points_here} LIMIT 1"))

    def count(self, table: str) -> int | None:
        return super().count(table) if (self.table_info(table, "data_length") or 0) <= _COUNTED_UP_TO_BYTES else None


def _in_page(column: MySqlType, *, is_key: bool) -> int:
    """The most bytes that the column takes of its row's page."""
    if column.base in _SHORTENED:
        return _KEY_BYTES if is_key else _POINTER_BYTES
    if not column.base.startswith("var"):
        return _OTHER_BYTES
    size = column.sizes[0] * (4 if column.base == "varchar" else 1)
    return size + 2 if is_key or size <= _ALWAYS_IN_PAGE else _POINTER_BYTES
