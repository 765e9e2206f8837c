"""One connection to one SQL database: all that the shared source and target need from it."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

import pyarrow as pa

from openetl_dagster.core.query import RawRows
from openetl_dagster.core.source import TableSchema
from openetl_dagster.core.target import Load
from openetl_dagster.sql.dialect import Dialect
from openetl_dagster.types.bad_rows import is_about_rows
from openetl_dagster.types.errors import AdapterError, invalid_config

# A stage lasts for the connection, or until a load publishes its rows, or becomes the table itself.
Lifetime = Literal["session", "load", "table"]


class Session(Dialect):
    """`table` arguments are plain names in the configured schema; `relation` arguments are SQL."""

    schema: str
    # The column that numbers a stage's rows as they arrive, and its type unless it is built in.
    arrival = "_openetl_arrival"
    arrival_type: str | None = None
    text_type = "VARCHAR"
    name_type = "VARCHAR"
    incarnation_type = "VARCHAR"
    # Whether `attempt` works inside a transaction.
    has_savepoints = True
    # Whether EXISTS is quick without an index.
    has_hash_joins = True
    # Whether several sessions can fill one stage with raw rows.
    shares_stages = False
    # Goes between the column list and the SELECT of an INSERT.
    insert_option = ""

    @abstractmethod
    def close(self) -> None:
        """Roll back what is open, and disconnect."""

    @abstractmethod
    def rows(self, sql: str) -> list[tuple[Any, ...]]: ...

    @abstractmethod
    def execute(self, sql: str) -> int:
        """The number of rows that the statement changed."""

    def change(self, statement: str, rows: str, *, adds: bool = False) -> int:
        """`execute`, for a write to a target table. `rows` is the FROM and WHERE of the rows that it must change."""
        return self.execute(statement)

    def scalar(self, sql: str) -> Any:
        return self.rows(sql)[0][0]

    def relation(self, table: str) -> str:
        return f"{self.quote(self.schema)}.{self.quote(self.fit_name(table))}"

    def fit_name(self, name: str) -> str:
        """The name as this database can store it."""
        return name

    def fold_name(self, name: str) -> str:
        """Equal for names that this database cannot tell apart."""
        return name

    def fold_column(self, name: str) -> str:
        return self.fold_name(name)

    def pairs(self, rows: list[tuple[str, str]], alias: str, names: tuple[str, str]) -> str:
        """A relation with these texts as its rows."""
        values = ", ".join(f"({self.literal(first)}, {self.literal(second)})" for first, second in rows)
        return f"(VALUES {values}) AS {alias} ({', '.join(names)})"

    @abstractmethod
    def list_tables(self) -> list[str]: ...

    @abstractmethod
    def shape(self, table: str) -> TableSchema | None: ...

    @abstractmethod
    def query_shape(self, relation: str) -> TableSchema: ...

    @abstractmethod
    def identity(self, table: str) -> str: ...

    @abstractmethod
    def stored(self, field: pa.Field) -> pa.Field:
        """The column as this database would hold it."""

    def storing(self, load: Load, existing: TableSchema | None) -> Callable[[pa.Field], pa.Field]:
        """`stored`, for a database where that depends on the rest of the table."""
        return self.stored

    @abstractmethod
    def type_sql(self, field: pa.Field) -> str: ...

    def definition(self, field: pa.Field) -> str:
        return f"{self.quote(field.name)} {self.type_sql(field)}"

    def start_publishing(self, existing: str | None) -> None:
        """The last moment at which the transaction may be committed and begun again."""

    def finish_publishing(self) -> None:
        self.execute("COMMIT")

    def rollback(self) -> None:
        self.execute("ROLLBACK")

    @abstractmethod
    def prepare(self, load: Load, fields: list[pa.Field], tables: dict[str, tuple[str, str]]) -> None:
        """Before the transaction: create what is missing of the schema, `tables` and the types of `fields`."""

    @abstractmethod
    def create_stage(self, table: str, columns: str, lifetime: Lifetime) -> str:
        """Gives the new relation."""

    @abstractmethod
    def insert(self, relation: str, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> int:
        """Casts the batches, column by column, to `schema`. Gives the number of rows."""

    def insert_raw(self, relation: str, incoming: pa.Schema, schema: pa.Schema, rows: RawRows) -> int | None:
        """None where the rows cannot be taken undecoded."""
        return None

    def takes_raw(self, incoming: pa.Schema, schema: pa.Schema, rows: RawRows) -> bool:
        """Whether `insert_raw` would take them."""
        return False

    def set_default(self, stage: str, column: str, number: int) -> None:
        self.execute(f"ALTER TABLE {stage} ALTER COLUMN {column} SET DEFAULT {number:d}")

    def drop(self, stage: str) -> None:
        self.execute(f"DROP TABLE {stage}")

    def add_column(self, table: str, field: pa.Field) -> None:
        self.execute(f"ALTER TABLE {self.relation(table)} ADD COLUMN {self.definition(field)}")

    def forget_deleted(self) -> None:
        """Called when rows have left a stage that is about to get a key."""

    def create_from(self, stage: str, table: str, keys: list[str], extra_columns: list[str]) -> None:
        """Makes the stage the table, less its extra columns."""
        for name in extra_columns:
            self.execute(f"ALTER TABLE {stage} DROP COLUMN {name}")
        self.adopt(stage, table)
        if keys:
            self.add_key(table, keys)

    def adopt(self, stage: str, table: str) -> None:
        self.execute(f"ALTER TABLE {stage} RENAME TO {self.quote(self.fit_name(table))}")

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """An error inside undoes only what was done inside."""
        self.execute("SAVEPOINT attempt")
        try:
            yield
        except AdapterError as error:
            if is_about_rows(error):
                self.execute("ROLLBACK TO SAVEPOINT attempt")
                self.execute("RELEASE SAVEPOINT attempt")
            raise
        self.execute("RELEASE SAVEPOINT attempt")

    @contextmanager
    def rehearsal(self, table: str, alter: Callable[[str], None]) -> Iterator[str]:
        """A relation that behaves like the table once `alter` has changed it. Nothing that is done to it lasts."""
        self.execute("BEGIN")
        alter(table)
        yield self.relation(table)
        self.execute("ROLLBACK")

    def as_text(self, field: pa.Field) -> str:
        """The column in a form that this database reads back."""
        return self.cast_text(self.quote(field.name))

    def cast_text(self, value: str) -> str:
        return f"CAST({value} AS {self.text_type})"

    def exact(self, value: str, field: pa.Field) -> str:
        """A column's value in a form that equals no other value, whatever the column's collation."""
        return value

    def indexed_key(self, value: str, field: pa.Field) -> str:
        """A key in the form that `index` holds."""
        return value

    def insert_into(self, table: str, relation: str) -> str:
        return f"INSERT INTO {relation}"

    def ranked(self, value: str, field: pa.Field) -> str:
        """A column's number or time in a form that sorts by size."""
        return value

    def delete_from(self, relation: str, alias: str) -> str:
        return f"DELETE FROM {relation} AS {alias}"

    def computed_columns(self, table: str, *, updating: bool) -> set[str]:
        """Those that the database fills itself, and refuses values for."""
        return set()

    def drop_key(self, table: str) -> None:
        """Empties the table, and takes its primary key away, in the load's transaction."""
        raise invalid_config(f"The key of {table} has changed, which cannot be done here in one step. Drop the table.")

    def key_holds(self, table: str, shape: TableSchema) -> bool:
        """Whether the shape's key is unique, as it is wherever the database enforces it."""
        return True

    def add_key(self, table: str, keys: list[str]) -> None:
        self.reserve([self.relation(table)])
        self.execute(f"ALTER TABLE {self.relation(table)} ADD PRIMARY KEY ({self.names(keys)})")

    def update(self, table: str, relation: str, stage: str, names: list[str], which: str) -> int:
        """Copies these columns from `s` to `t` where `which` holds."""
        return self.execute(f"{self.update_from(relation, stage, list(map(self.quote, names)))} WHERE {which}")

    def merges_in_one_pass(self, table: str, keys: list[str]) -> bool:
        """Whether MERGE does the same to the table as an UPDATE and then an INSERT."""
        return False

    def update_from(self, table: str, stage: str, names: list[str]) -> str:
        """Up to its WHERE, the statement that copies these quoted columns from `s` to `t`."""
        return f"UPDATE {table} AS t SET {', '.join(f'{name} = s.{name}' for name in names)} FROM {stage} AS s"

    def index(self, stage: str, keys: list[pa.Field]) -> None:
        """Called before a stage is searched by key, and before the table changes. It may be called twice."""

    def analyze(self, relation: str) -> None:
        """Called before a stage is joined."""

    def reserve(self, relations: list[str]) -> None:
        """Called before keys of these relations are indexed."""

    @abstractmethod
    def widen(self, table: str, fields: list[pa.Field]) -> None: ...

    @abstractmethod
    def differs(self, left: list[str], right: list[str]) -> str:
        """A condition that holds unless the two lists of values are the same, nulls included."""

    @abstractmethod
    def digest(self, values: list[str]) -> str:
        """A text that is equal for equal lists of values, nulls included."""

    @abstractmethod
    def row_hash(self, fields: list[pa.Field]) -> str:
        """A number that can be summed, and that is the same on two servers only if these columns' values are."""

    def summary(self, select: str) -> list[tuple[Any, ...]]:
        """`rows`, for a query that puts many rows in few groups."""
        return self.rows(select)

    def as_instant(self, text: str) -> str:
        return f"CAST({text} AS TIMESTAMP WITH TIME ZONE)"

    @abstractmethod
    def is_referenced(self, table: str) -> bool:
        """Whether a foreign key points at the table."""

    def newest_rows(self, relation: str, count: int) -> str:
        """A SELECT of the rows that were added last. A table that only grows is read in the order of its inserts."""
        earlier = max(self.scalar(f"SELECT count(*) FROM {relation}") - count, 0)
        return f"SELECT * FROM {relation} LIMIT {count:d} OFFSET {earlier:d}"

    def count(self, table: str) -> int | None:
        return int(self.scalar(f"SELECT count(*) FROM {self.relation(table)}"))

    @abstractmethod
    def incarnation(self, table: str, *, create: bool = False) -> str:
        """SQL for a value that changes when the table is dropped and made again, but survives a dump and restore."""
