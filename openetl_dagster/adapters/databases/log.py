"""What the logs of SQL databases share: the keys that were touched, and reading their rows."""

from abc import abstractmethod
from collections.abc import Callable
from contextlib import closing
from typing import Any

import pyarrow as pa

from openetl_dagster.adapters.databases.source import SqlSourceT
from openetl_dagster.adapters.strategies.log import LogExtract, LogReader
from openetl_dagster.core.query import Part, Query
from openetl_dagster.core.source import ChunkedExtract
from openetl_dagster.sql.duckdb.changes import ChangeSet
from openetl_dagster.types.batches import Batches
from openetl_dagster.types.columns import select_fields


class KeyedLog(LogReader[SqlSourceT]):
    """Keys may be in any spelling that `lookup` and `absent` understand."""

    keys_at_once: int

    @abstractmethod
    def lookup(self, query: Query, keys: pa.RecordBatch) -> Batches:
        """The query's rows that have exactly these keys, whatever their collation takes for equal."""

    @abstractmethod
    def absent(self, keys: pa.RecordBatch) -> Batches:
        """Those that no row has, in the types of their columns."""

    def start(self) -> None:
        """Call this inside the snapshot."""
        self.key = self.followed_key()
        self._touched, self._vacated = (self.resources.enter_context(closing(ChangeSet(self.key))) for _ in "tv")

    def touch(self, keys: pa.RecordBatch) -> None:
        """Rows were inserted or updated, and then had these keys."""
        self._add(self._touched, keys)

    def vacate(self, keys: pa.RecordBatch) -> None:
        """Rows had these keys, and were deleted or given others."""
        self._add(self._vacated, keys)
        if set(self.key) != set(self.source.table_schema(self.table).primary_key):
            # Another row with the same key may now take its place.
            self.touch(keys)

    @property
    def count(self) -> int:
        return len(self._touched) + len(self._vacated)

    def rows(self, query: Query) -> Batches:
        return self._each(self._touched, lambda keys: self.lookup(query, keys))

    def deleted_keys(self, query: Query) -> Batches:
        with closing(self._each(self._vacated, self.absent)) as batches:
            yield from (batch.select(list(query.fields)) for batch in batches)

    def key_schema(self) -> pa.Schema:
        return select_fields(self.source.table_schema(self.table).columns, self.key)

    def key_query(self) -> Query:
        return Query(self.table, self.key)

    def _add(self, changes: ChangeSet, keys: pa.RecordBatch) -> None:
        if any(column.null_count for column in keys.columns):
            self.reread("the log does not give the key of a changed row")
        elif keys.num_rows:
            changes.add(keys)

    def _each(self, changes: ChangeSet, read: Callable[[pa.RecordBatch], Batches]) -> Batches:
        with closing(changes.rows(self.key, self.keys_at_once)) as chunks:
            for keys in chunks:
                yield from read(keys)


class KeyedLogExtract(LogExtract, ChunkedExtract):
    """Comes before a database's own extract among the bases. It narrows that one to the rows that the log names."""

    log: KeyedLog[Any]

    def rows(self, query: Query) -> Batches:
        return self.log.source.read(query) if self.log.is_whole else self.log.rows(query)

    def estimate_rows(self, query: Query) -> int | None:
        return super().estimate_rows(query) if self.log.is_whole else self.log.count

    def split(self, query: Query, rows: int) -> list[Part]:
        return super().split(query, rows) if self.log.is_whole else []  # type: ignore[safe-super]
