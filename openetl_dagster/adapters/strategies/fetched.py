"""The extract of a source that fetches its rows to disk first, since only then does it know their columns."""

from collections.abc import Sequence
from typing import Protocol

from openetl_dagster.core.query import Query
from openetl_dagster.core.source import Extract, TableSchema
from openetl_dagster.types.batches import Batches


class Fetched(Protocol):
    def __len__(self) -> int: ...
    def rows(self, fields: Sequence[str], batch_size: int) -> Batches: ...
    def deleted(self, fields: Sequence[str], batch_size: int) -> Batches: ...


class FetchedExtract(Extract):
    def __init__(self, schema: TableSchema, fetched: Fetched, *, is_current: bool) -> None:
        super().__init__(schema)
        self._fetched, self._is_current, self.deletes = fetched, is_current, "listed"

    def rows(self, query: Query) -> Batches:
        return self._fetched.rows(query.fields, query.batch_size)

    def deleted_keys(self, query: Query) -> Batches:
        return self._fetched.deleted(query.fields, query.batch_size)

    def estimate_rows(self, query: Query) -> int:
        return len(self._fetched)

    def is_current(self) -> bool:
        return self._is_current
