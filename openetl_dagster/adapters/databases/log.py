"""What the log readers of SQL databases share: collecting the changed keys, and reading their rows."""

from abc import abstractmethod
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
    """A subclass adds the keys that it finds in the log, in any form that its `lookup` and `absent` understand."""

    keys_at_once: int

    @abstractmethod
    def lookup(self, query: Query, keys: pa.RecordBatch) -> Batches:
        """The query's rows that have exactly these keys, even if the collation takes other keys for equal."""

    @abstractmethod
    def absent(self, keys: pa.RecordBatch) -> Batches:
        """Those of the keys that no row has, in the types of the key columns."""

    def start(self) -> None:
        """Call this inside the snapshot."""
        self.key = self.followed_key()
        self._written, self._removed = (self.resources.enter_context(closing(ChangeSet(self.key))) for _ in range(2))

    def add_written(self, keys: pa.RecordBatch) -> None:
        """Takes the keys of inserted rows, and the new keys of updated rows."""
        self._add(self._written, keys)

    def add_removed(self, keys: pa.RecordBatch) -> None:
        """Takes the keys of deleted rows, and the old keys of rows whose key was updated."""
        self._add(self._removed, keys)
        if set(self.key) != set(self.source.table_schema(self.table).primary_key):
            # This key need not be unique, so another row with the same key may now be the one to load.
            self.add_written(keys)

    @property
    def count(self) -> int:
        return len(self._written) + len(self._removed)

    def written_keys(self) -> Batches:
        return self._written.rows(self.key, self.keys_at_once)

    def rows(self, query: Query) -> Batches:
        for keys in self.written_keys():
            yield from self.lookup(query, keys)

    def deleted_keys(self, query: Query) -> Batches:
        for keys in self._removed.rows(self.key, self.keys_at_once):
            yield from (batch.select(list(query.fields)) for batch in self.absent(keys))

    def key_schema(self) -> pa.Schema:
        return select_fields(self.source.table_schema(self.table).columns, self.key)

    def _add(self, changes: ChangeSet, keys: pa.RecordBatch) -> None:
        if any(column.null_count for column in keys.columns):
            self.reread("the log does not give the key of a changed row")
        elif keys.num_rows:
            changes.add(keys)


class KeyedLogExtract(LogExtract, ChunkedExtract):
    """Narrows a database's own extract to the rows that the log names. List this class first among the bases."""

    log: KeyedLog[Any]

    def rows(self, query: Query) -> Batches:
        return self.log.source.read(query) if self.log.is_whole else self.log.rows(query)

    def estimate_rows(self, query: Query) -> int | None:
        return super().estimate_rows(query) if self.log.is_whole else self.log.count

    def split(self, query: Query, rows: int) -> list[Part]:
        return super().split(query, rows) if self.log.is_whole else []  # type: ignore[safe-super]
