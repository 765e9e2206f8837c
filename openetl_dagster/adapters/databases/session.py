"""One connection to one SQL database: all that the shared source and target need from it."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

import pyarrow as pa

from openetl_dagster.core.errors import AdapterError
from openetl_dagster.core.refusals import is_about_rows
from openetl_dagster.core.source import RawRows, Shape
from openetl_dagster.core.sql import Dialect
from openetl_dagster.core.target import Load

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

    @abstractmethod
    def list_tables(self) -> list[str]: ...

    @abstractmethod
    def shape(self, table: str) -> Shape | None: ...

    @abstractmethod
    def query_shape(self, relation: str) -> Shape: ...

    @abstractmethod
    def identity(self, table: str) -> str: ...

    @abstractmethod
    def stored(self, field: pa.Field) -> pa.Field:
        """The column as this database would hold it."""

    @abstractmethod
    def type_sql(self, field: pa.Field) -> str: ...

    def definition(self, field: pa.Field) -> str:
        return f"{self.quote(field.name)} {self.type_sql(field)}"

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
        return f"CAST({self.quote(field.name)} AS {self.text_type})"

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

    def as_instant(self, text: str) -> str:
        return f"CAST({text} AS TIMESTAMP WITH TIME ZONE)"

    @abstractmethod
    def is_referenced(self, table: str) -> bool:
        """Whether a foreign key points at the table."""

    def count(self, table: str) -> int | None:
        return int(self.scalar(f"SELECT count(*) FROM {self.relation(table)}"))

    @abstractmethod
    def incarnation(self, table: str, *, create: bool = False) -> str:
        """SQL for a value that changes when the table is dropped and made again, but survives a dump and restore."""
