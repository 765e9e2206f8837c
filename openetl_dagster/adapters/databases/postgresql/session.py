"""What the shared SQL source and target need from PostgreSQL."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import chain
from typing import Any

import pyarrow as pa

from openetl_dagster.adapters.databases.postgresql import encoding, views
from openetl_dagster.adapters.databases.postgresql.catalog import Catalog
from openetl_dagster.adapters.databases.postgresql.client import Client
from openetl_dagster.adapters.databases.postgresql.copy import copy_in
from openetl_dagster.adapters.databases.postgresql.target_table import TargetTable
from openetl_dagster.adapters.databases.postgresql.types import DIALECT, PgType
from openetl_dagster.core.query import RawRows
from openetl_dagster.core.source import TableSchema
from openetl_dagster.core.target import Load
from openetl_dagster.runtime.threads import map_ahead
from openetl_dagster.sql.ordering import parents_first
from openetl_dagster.sql.writer import Lifetime, Session
from openetl_dagster.types.casting import cast_batch
from openetl_dagster.types.columns import family, native_of, type_name
from openetl_dagster.types.errors import AdapterError

# Counting a larger table on every run would cost more than a small sync.
_COUNTED_UP_TO_BYTES = 2 * 2**30
_HAS_MERGE = 150000


class PostgresSession(Client, Session):
    arrival_type = "bigint GENERATED ALWAYS AS IDENTITY (CACHE 10000)"
    incarnation_type = "regclass"
    insert_option = "OVERRIDING SYSTEM VALUE"
    shares_stages = True
    # The table that is being loaded, if it exists, and the columns that it gets.
    _target: TargetTable | None = None
    _loaded: list[pa.Field]

    @cached_property
    def catalog(self) -> Catalog:
        return Catalog(self)

    def list_tables(self) -> list[str]:
        references = self.rows(
            "SELECT c.relname, p.relname FROM pg_constraint JOIN pg_class c ON c.oid = conrelid "
            "JOIN pg_class p ON p.oid = confrelid AND p.relnamespace = c.relnamespace "
            f"JOIN pg_namespace n ON n.oid = c.relnamespace WHERE nspname = {self.literal(self.schema)}"
        )
        return parents_first(self.catalog.tables(), references)

    def shape(self, table: str) -> TableSchema | None:
        return self.catalog.table(self.relation(table))

    def query_shape(self, relation: str) -> TableSchema:
        return self.catalog.query(relation)

    def identity(self, table: str) -> str:
        server = self.scalar("SELECT extract(epoch FROM pg_postmaster_start_time()) || '/' || current_database()")
        return f"{DIALECT}/{server}/{self.relation(table)}"

    def lock_key(self, name: str) -> str:
        return f"hashtextextended({self.literal('openetl ' + name)}, 0)"

    def stored(self, field: pa.Field) -> pa.Field:
        stored = self.catalog.local(PgType.of(field)).field(self.fit_name(field.name))
        # What left PostgreSQL as text goes back as text.
        return stored.with_type(pa.string()) if native_of(field, DIALECT) and family(field.type) == "text" else stored

    def type_sql(self, field: pa.Field) -> str:
        return self.catalog.sql(PgType.of(field))

    def prepare(self, load: Load, fields: list[pa.Field], tables: dict[str, tuple[str, str]]) -> None:
        settings = "SET maintenance_work_mem = '256MB'; SET work_mem = '64MB'; SET synchronize_seqscans = off"
        self._target, self._loaded = TargetTable.read(self, self.relation(load.table), first=settings), fields
        # IF NOT EXISTS is not safe against another run that does the same, and asks for privileges even when it skips.
        self.execute(f"BEGIN; SELECT pg_advisory_xact_lock({self.lock_key(self.schema)})")
        if not self.rows(f"SELECT 1 FROM pg_namespace WHERE nspname = {self.literal(self.schema)}"):
            self.execute(f"CREATE SCHEMA {self.quote(self.schema)}")
        for table, (columns, key) in tables.items():
            if self.shape(table) is None:
                self.execute(f"CREATE TABLE {self.relation(table)} ({columns}, PRIMARY KEY ({key}))")
        self.catalog.forget()
        for field, incoming in zip(fields, load.schema, strict=True):
            self.catalog.create(PgType.of(field), PgType.of(incoming), load)
        # A new enum label cannot be used in the transaction that adds it.
        self.execute("COMMIT")

    def start_publishing(self, existing: str | None) -> None:
        if self._target and self._target.deferrable:
            # A merge takes several statements, and only their sum has to keep the constraints.
            self.execute("SET CONSTRAINTS ALL DEFERRED")

    def finish_publishing(self) -> None:
        if self._target:
            self._target.advance_sequences(self, self._loaded)
        super().finish_publishing()

    def change(self, statement: str, rows: str, *, adds: bool = False) -> int:
        if (target := self._target) and target.may_drop_writes:
            return target.change(self, statement, rows, adds=adds)
        return self.execute(statement)

    def update(self, table: str, relation: str, stage: str, names: list[str], which: str) -> int:
        statement = f"{self.update_from(relation, stage, list(map(self.quote, names)))} WHERE {which}"
        return self.change(statement, f"FROM {relation} AS t WHERE EXISTS (SELECT FROM {stage} AS s WHERE {which})")

    def execute(self, sql: str) -> int:
        try:
            return super().execute(sql)
        except AdapterError as error:
            raise self._target.explained(error) if self._target else error from None

    def add_key(self, table: str, keys: list[str]) -> None:
        if self._target and self._target.deferrable:
            # A table cannot be altered while checks of its rows are pending.
            self.execute("SET CONSTRAINTS ALL IMMEDIATE")
        super().add_key(table, keys)

    def newest_rows(self, relation: str, count: int) -> str:
        if self.scalar(f"SELECT relkind IN ('v', 'f') FROM pg_class WHERE oid = {self.literal(relation)}::regclass"):
            return super().newest_rows(relation, count)
        # An insert may fill a gap in an early page. A negative age is that of a very old row whose id has wrapped.
        return f"SELECT * FROM {relation} ORDER BY age(xmin) < 0, age(xmin) LIMIT {count:d}"

    def create_stage(self, table: str, columns: str, lifetime: Lifetime) -> str:
        relation = f"pg_temp.{self.quote(table)}" if lifetime == "session" else self.relation(table)
        self.execute(f"CREATE {'UNLOGGED ' * (lifetime == 'load')}TABLE {relation} ({columns})")
        if lifetime != "session":
            # Autovacuum would scan the growing stage, and hold up the lock that the next part needs.
            self.execute(f"ALTER TABLE {relation} SET (autovacuum_enabled = false)")
        return relation

    def adopt(self, stage: str, table: str) -> None:
        self.execute(f"ALTER TABLE {stage} SET LOGGED, RESET (autovacuum_enabled)")
        super().adopt(stage, table)

    def insert(self, relation: str, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> int:
        target = f"{relation} ({self.names(schema.names)})"
        filled = (batch for batch in batches if batch.num_rows)
        if any(PgType.of(field).wire == "money" for field in schema):
            # The server would round to the digits of its own currency.
            cents = pa.decimal128(22, self.scalar("SELECT scale(0::money::numeric)"))
            schema = pa.schema(f.with_type(cents) if PgType.of(f).wire == "money" else f for f in schema)
        if all(map(encoding.has_binary_form, schema)):
            blocks = map_ahead(lambda batch: encoding.to_binary(cast_batch(batch, schema)), filled)
            return copy_in(self, target, "binary", chain([encoding.BINARY_HEADER], blocks, [encoding.BINARY_TRAILER]))
        blocks = map_ahead(lambda b: encoding.to_csv(cast_batch(b, _parsed_by_server(b, schema))), filled)
        return copy_in(self, target, "csv", blocks)

    def takes_raw(self, incoming: pa.Schema, schema: pa.Schema, rows: RawRows) -> bool:
        return rows.format.startswith(f"{DIALECT}/") and list(map(type_name, incoming)) == list(map(type_name, schema))

    def insert_raw(self, relation: str, incoming: pa.Schema, schema: pa.Schema, rows: RawRows) -> int | None:
        if not self.takes_raw(incoming, schema, rows):
            return None
        format_ = rows.format.partition("/")[2]
        return copy_in(self, f"{relation} ({self.names(schema.names)})", format_, (block for block, _ in rows.blocks()))

    @contextmanager
    def rehearsal(self, table: str, alter: Callable[[str], None]) -> Iterator[str]:
        with super().rehearsal(table, alter) as relation:
            self.execute("SET CONSTRAINTS ALL IMMEDIATE")
            yield relation

    def analyze(self, relation: str) -> None:
        # The join needs only a row count, so a small sample does.
        self.execute(f"SET LOCAL default_statistics_target = 10; ANALYZE {relation}")

    def widen(self, table: str, fields: list[pa.Field]) -> None:
        changes = [
            f"ALTER {self.quote(field.name)} TYPE {self.type_sql(field)} "
            # Through text, a float keeps the digits that name it; a direct cast to numeric keeps only 15.
            f"USING {self.quote(field.name)}{'::text' * (PgType.of(field).wire == 'numeric')}::{self.type_sql(field)}"
            for field in fields
        ]
        with views.set_aside(self, self.relation(table), [field.name for field in fields]):
            self.execute(f"ALTER TABLE {self.relation(table)} {', '.join(changes)}")

    def computed_columns(self, table: str, *, updating: bool) -> set[str]:
        kinds = "attgenerated <> ''" + " OR attidentity = 'a'" * updating
        rows = self.rows(f"SELECT attname FROM pg_attribute WHERE attrelid = {self.incarnation(table)} AND ({kinds})")
        return {name for (name,) in rows}

    def drop_key(self, table: str) -> None:
        shape, oid = self.shape(table), self.incarnation(table)
        assert shape is not None
        name = self.scalar(f"SELECT conname FROM pg_constraint WHERE conrelid = {oid} AND contype = 'p'")
        freed = "".join(f", ALTER {self.quote(key)} DROP NOT NULL" for key in shape.primary_key)
        self.execute(f"ALTER TABLE {self.relation(table)} DROP CONSTRAINT {self.quote(name)}{freed}")

    def merges_in_one_pass(self, table: str, keys: list[str]) -> bool:
        if self._target and self._target.may_drop_writes:
            return False
        # With a second unique index, an update must first free the value that an insert takes.
        shape = self.shape(table)
        if self.connection.info.server_version < _HAS_MERGE or not shape or set(shape.primary_key) != set(keys):
            return False
        is_plain: bool = self.scalar(
            "SELECT relkind = 'r' AND NOT (relhasrules OR relhassubclass OR relrowsecurity) AND NOT EXISTS ("
            "SELECT FROM pg_index WHERE indrelid = c.oid AND (indisunique OR indisexclusion) AND NOT indisprimary) "
            f"FROM pg_class AS c WHERE oid = {self.incarnation(table)}"
        )
        return is_plain

    def differs(self, left: list[str], right: list[str]) -> str:
        # Compares stored bytes, so it works for types with no equality, such as json.
        return f"ROW({', '.join(left)})::record *<> ROW({', '.join(right)})::record"

    def digest(self, values: list[str]) -> str:
        return f"sha256(convert_to(ROW({', '.join(values)})::text, 'UTF8'))"

    def row_hash(self, fields: list[pa.Field]) -> str:
        # Not hash_record: that takes -1.5 for 1.5, and misses values that have changed places.
        return f'hashtextextended(ROW({self.names(field.name for field in fields)})::text COLLATE "C", 0)'

    def summary(self, select: str) -> list[tuple[Any, ...]]:
        # The planner expects as many groups as there are keys, and would sort all rows. Servers differ in their zones.
        self.execute("SET enable_sort = off; SET TimeZone = 'UTC'")
        rows = self.rows(select)
        self.execute("RESET enable_sort; RESET TimeZone")
        return rows

    def is_referenced(self, table: str) -> bool:
        # A foreign key may point at just one of its partitions, or at a table that inherits from it.
        return bool(
            self.rows(
                f"WITH RECURSIVE tree (id) AS (SELECT {self.incarnation(table)}::oid "
                "UNION SELECT inhrelid FROM pg_inherits JOIN tree ON inhparent = id) "
                "SELECT 1 FROM pg_constraint JOIN tree ON confrelid = id LIMIT 1"
            )
        )

    def count(self, table: str) -> int | None:
        oid = self.incarnation(table)
        size = self.scalar(
            f"SELECT pg_relation_size({oid}) + coalesce(sum(pg_relation_size(relid)), 0) "
            f"FROM pg_partition_tree({oid}) WHERE level > 0"
        )
        return super().count(table) if size <= _COUNTED_UP_TO_BYTES else None

    def incarnation(self, table: str, *, create: bool = False) -> str:
        # A dump writes a regclass by name.
        return f"{self.literal(self.relation(table))}::regclass"


def _parsed_by_server(batch: pa.RecordBatch, schema: pa.Schema) -> pa.Schema:
    """Text bound for an array or interval column stays text, since only the server knows all their spellings."""

    def is_parsed(field: pa.Field) -> bool:
        native, kind = native_of(field), family(field.type)
        may_round = (native and native.limit is not None) or (
            kind == "list" and family(field.type.value_type) == "decimal"
        )
        return kind in ("list", "interval") and not may_round

    return pa.schema(
        pa.field(field.name, pa.string()) if family(have) == "text" and is_parsed(field) else field
        for field, have in zip(schema, batch.schema.types, strict=True)
    )
