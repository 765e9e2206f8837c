"""The contract of a source."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Generic

import pyarrow as pa

from openetl_dagster.config.filters import Filter, SortKey
from openetl_dagster.core.adapter import ConfigT, Connection

Batches = Generator[pa.RecordBatch, None, None]


@dataclass(frozen=True)
class Shape:
    schema: pa.Schema
    primary_key: tuple[str, ...] = ()


@dataclass(frozen=True)
class Query:
    """Column names are spelled as in the table's shape."""

    table: str
    fields: tuple[str, ...]
    filter: Filter | None = None
    sort: tuple[SortKey, ...] = ()
    limit: int | None = None
    batch_size: int = 65536


@dataclass(frozen=True)
class RawRows:
    """Rows in a database's own wire format, which a target of the same kind can take undecoded."""

    format: str
    # Gives blocks of bytes, each with its number of rows.
    blocks: Callable[[], Iterator[tuple[bytes | bytearray, int]]]


class Source(ABC, Generic[ConfigT]):
    """Connects when made, and disconnects in `close`. Raises only AdapterError."""

    def __init__(self, connection: Connection[ConfigT]) -> None:
        self.connection = connection
        self.config = connection.config
        # What is pushed here is closed with the source.
        self.resources = ExitStack()

    def close(self) -> None:
        self.resources.close()

    def check(self) -> None:
        """Raise if the source cannot be reached."""
        self.list_tables()

    @abstractmethod
    def list_tables(self) -> list[str]:
        """What a wildcard can match."""

    @abstractmethod
    def describe(self, table: str) -> Shape:
        """Columns and key."""

    def snapshot(self, query: Query) -> Shape:
        """Fix the moment that all later reads see, where the source can. They give exactly this shape's types."""
        return self.describe(query.table)

    @abstractmethod
    def read(self, query: Query) -> Batches:
        """Stream the query's fields, in its order of fields.

        Unless the adapter declares `pushdown`, the query has no filter, sort or limit.
        """

    def read_raw(self, query: Query) -> RawRows | None:
        return None

    def estimate_rows(self, query: Query) -> int | None:
        """For the progress bar. Must be cheap."""
        return None

    def holds(self, table: str, identity: str) -> bool:
        """Whether writing the target of that identity would change what this source reads."""
        return False
