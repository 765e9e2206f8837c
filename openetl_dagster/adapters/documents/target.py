"""Writing to any document store."""

from abc import abstractmethod
from collections.abc import Mapping
from contextlib import closing
from functools import cached_property, partial

import pyarrow as pa

from openetl_dagster.adapters.documents.census import ID, field_of
from openetl_dagster.adapters.documents.lease import Lease
from openetl_dagster.adapters.documents.metadata import TableMetadata
from openetl_dagster.adapters.documents.scratch import scratch, token
from openetl_dagster.adapters.documents.staging import DocumentStage
from openetl_dagster.adapters.documents.store import Scan, Store
from openetl_dagster.core.adapter import ConfigT, Connection
from openetl_dagster.core.state import TableState
from openetl_dagster.core.target import Load, TableStatus, Target


class DocumentTarget(Target[ConfigT]):
    def __init__(self, connection: Connection[ConfigT]) -> None:
        super().__init__(connection)
        self._leases: dict[str, Lease] = {}

    @abstractmethod
    def connect(self) -> Store: ...

    @cached_property
    def store(self) -> Store:
        store = self.connect()
        self.resources.callback(store.close)
        return store

    def try_lock(self, table: str) -> bool:
        return self.connection.read_only or self._lease(table).try_acquire()

    def identity(self, table: str) -> str:
        return self.store.identity(table)

    def status(self, table: str) -> TableStatus:
        if self.store.incarnation(table) is None:
            return TableStatus(exists=False)
        book = TableMetadata.of(self.store, table)
        states = book.table_states()
        follows = any(state.progress for state in states.values())
        with closing(self.store.scan(Scan(table, {}, fields=(), page_rows=1))) as pages:
            lacks_rows = follows and next(pages, None) is None
        return TableStatus(True, states, lacks_rows, partial(self._columns, table, book), forgets_types=True)

    def begin(self, load: Load) -> DocumentStage:
        return self.resources.enter_context(closing(DocumentStage(self.store, load, self._lease(load.table))))

    def save_states(self, table: str, states: dict[str, TableState]) -> None:
        self._lease(table).confirm()
        TableMetadata.of(self.store, table).with_states(states).save(self.store, table)

    def checkpoint(self, table: str, pipeline: str) -> None:
        """The stage is on this machine, and does not outlive its run."""

    def discard_stage(self, table: str, pipeline: str) -> None:
        self.store.drop_drafts(table)

    def rejects(self, table: str, pipeline: str) -> Mapping[str, str]:
        return TableMetadata.of(self.store, table).read_rejects(self.store, pipeline)

    def preview(self, load: Load) -> list[str]:
        with closing(DocumentStage(self.store, load, self._lease(load.table))) as staging:
            return staging.changes if staging.incarnation else [f"create {self.store.noun} {load.table}"]

    def repeated_keys(self, table: str, keys: list[str]) -> int:
        # The store itself keeps ids unique, and the key of a table that was made with it.
        if ID in keys or TableMetadata.of(self.store, table).keys == tuple(keys):
            return 0
        with (
            closing(scratch("CREATE TABLE keys (key TEXT)")) as disk,
            closing(self.store.scan(Scan(table, {}, fields=keys))) as pages,
        ):
            rows = ((token(self.store.codec, document, keys),) for page in pages for document in page)
            disk.executemany("INSERT INTO keys VALUES (?)", rows)
            repeats = "SELECT count(*) FROM (SELECT 1 FROM keys GROUP BY key HAVING count(*) > 1)"
            return int(disk.execute(repeats).fetchone()[0])

    def _columns(self, table: str, book: TableMetadata) -> list[pa.Field]:
        """Those that were written, or else those of the first documents."""
        if (written := book.written) is not None:
            return list(written)
        census = self.store.census(Scan(table, {}, page_rows=100, top=100))
        return [field_of(name, tally, self.store.codec.dialect) for name, tally in census.items()]

    def _lease(self, table: str) -> Lease:
        if table not in self._leases:
            self._leases[table] = Lease(self.store, table)
            self.resources.callback(self._leases[table].release)
        return self._leases[table]
