"""Finds the changed documents of a collection in its change stream, and holds them on disk.

MongoDB keeps a snapshot for only minutes. So a long read takes documents as they are, and those that changed
meanwhile are then read again, in a snapshot.
"""

from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from datetime import UTC, datetime
from functools import partial

import bson

from openetl_dagster.adapters.documents.codec import Document
from openetl_dagster.adapters.documents.inference import ID
from openetl_dagster.adapters.documents.mongodb.collections import MongoCollections, MongoExtract
from openetl_dagster.adapters.documents.mongodb.streams import HISTORY_LOST, NO_SNAPSHOT
from openetl_dagster.adapters.documents.scratch import ScratchDatabase
from openetl_dagster.adapters.documents.source import changed_types
from openetl_dagster.adapters.documents.store import Scan
from openetl_dagster.adapters.strategies.log import LogExtract, LogReader, lost
from openetl_dagster.core.log import LogConsumer, LogOffset
from openetl_dagster.core.query import Query
from openetl_dagster.types.batches import Batches
from openetl_dagster.types.columns import select_fields
from openetl_dagster.types.errors import AdapterError, ErrorCode

_ROUNDS = 10
_TABLES = (
    # A document that is gone has only its key.
    "CREATE TABLE documents (token TEXT PRIMARY KEY, key BLOB, document BLOB); "
    "CREATE TABLE touched (token TEXT PRIMARY KEY, key BLOB)"
)


class MongoLog(LogReader[MongoCollections]):
    def __init__(self, source: MongoCollections, table: str, consumer: LogConsumer, resources: ExitStack) -> None:
        super().__init__(source, table, consumer, resources)
        self._store, self._codec = source.store, source.store.codec
        self._disk = resources.enter_context(closing(ScratchDatabase(self._codec, _TABLES)))
        # The time of the last event that was met.
        self._last_event = 0

    def server_problems(self) -> Iterator[str]:
        return self._store.server_problems()

    def table_problems(self) -> Iterator[str]:
        self.source.find(self.table)
        return self._store.table_problems(self.table)

    def place(self, offset: LogOffset) -> str:
        return datetime.fromtimestamp(offset["time"] >> 32, UTC).isoformat()

    def catch_up(self, since: LogOffset | None, *, dry_run: bool) -> LogOffset:
        source, store, table, time = self.source, self._store, self.table, 0
        table_id = store.table_id(table)
        if since and since["incarnation"] != table_id:
            self.reread("it is a new collection")
        elif since and self._may_be_restored(since):
            self.reread("the server has restarted, perhaps from a backup")
        elif since:
            self._last_event = since["witness"]
            source.reset_stats(table, since["census"])
            before, self.key = source.table_schema(table).columns, self.followed_key()
            time = self._advance(since["time"]) or 0
            for name in changed_types(before, source.table_schema(table).columns) if time else ():
                self.reread(f'"{name}" has a new type')
            if not time:
                self.reread("it was renamed or dropped for a time")
            elif self.count and self.key != (ID,):
                self.reread(f"it has changed, and the target's rows are not found by {ID}")
        if self.is_whole:
            time = self._copy()
        # These keys are stored. "incarnation" is the table id, and "census" holds the field statistics.
        return {
            "time": time,
            "witness": self._last_event,
            "process": store.process,
            "incarnation": table_id,
            "census": source.stats_as_json(table),
        }

    @property
    def count(self) -> int:
        return int(self._disk.execute("SELECT count(*) FROM documents").fetchone()[0])

    def extract(self) -> LogExtract:
        select = "SELECT document FROM documents WHERE document IS NOT NULL"
        self.source.logged_pages = partial(self._disk.pages, select)
        return _Changes(self.source, self.table)

    def deleted_keys(self, query: Query) -> Batches:
        schema = select_fields(self.source.table_schema(self.table).columns, query.fields)
        kinds = dict(self.source.stats_as_json(self.table))[ID]["kinds"]
        for page in self._disk.pages("SELECT key FROM documents WHERE document IS NULL"):
            # A document whose id has another type was inserted and deleted between two syncs, so no target has it.
            if known := [key for key in page if self._codec.fits([key[ID]], kinds)]:
                yield self._codec.batch(known, schema)

    def lag(self, offset: LogOffset) -> None:
        with closing(self._events(offset["time"], offset["time"])) as events:
            next(events, None)

    def probe(self) -> str:
        self.source.find(self.table)
        # Even a quiet collection is synced every hour, so that its position moves on before the oplog drops it.
        return f"{self._store.probe(self.table)} {datetime.now(UTC):%F %H}"

    def _copy(self) -> int:
        source, store, table = self.source, self._store, self.table
        self._disk.execute("DELETE FROM documents")
        self._last_event, start = 0, store.now(table)
        source.reset_stats(table, None)
        source.add_stats(table, store.field_stats(Scan(table, {})))
        for page in store.scan(Scan(table, {})):
            self._keep(page)
        if (time := self._advance(start)) is None:
            raise AdapterError(f'"{table}" was dropped or renamed during the read.', retryable=True)
        if not source.table_schema(table).columns.names and self.consumer.last:
            # With no columns, the target could not be emptied.
            source.reset_stats(table, self.consumer.last.mark.get("census"))
        return time

    def _advance(self, time: int) -> int | None:
        """Brings the documents on disk up to date, and gives their time. None if the collection was replaced."""
        for _ in range(_ROUNDS):
            since, time = time, max(self._store.now(self.table), time)
            self._disk.execute("DELETE FROM touched")
            with closing(self._events(since + 1, time)) as events:
                for self._last_event, key in events:
                    if key is None:
                        return None
                    row = self._codec.key_text(key), bson.encode({ID: key[ID]})
                    self._disk.execute("INSERT OR IGNORE INTO touched VALUES (?, ?)", row)
            try:
                self._fetch(time)
            except AdapterError as error:
                if error.context.get("code") not in NO_SNAPSHOT:
                    raise
                self._fetch(None)
            else:
                return time
        message = f'"{self.table}" changes faster than it can be read. Raise minSnapshotHistoryWindowInSeconds.'
        raise AdapterError(message, ErrorCode.DOWNLOAD_FAILED)

    def _fetch(self, time: int | None) -> None:
        self._disk.execute("REPLACE INTO documents SELECT token, key, NULL FROM touched")
        for page in self._disk.pages("SELECT key FROM touched"):
            ids = [key[ID] for key in page]
            self.source.add_stats(self.table, self._store.field_stats_at(self.table, ids, time))
            self._keep(self._store.fetch(self.table, ids, time))

    def _keep(self, documents: Iterable[Document]) -> None:
        rows = ((self._codec.key_text(one), bson.encode(one)) for one in documents)
        self._disk.executemany("REPLACE INTO documents VALUES (?, NULL, ?)", rows)

    def _events(self, first: int, last: int) -> Generator[tuple[int, Document | None], None, None]:
        try:
            yield from self._store.events(self.table, first, last) if first <= last else ()
        except AdapterError as error:
            if error.context.get("code") == HISTORY_LOST:
                raise lost("MongoDB's oplog no longer reaches back far enough") from None
            raise

    def _may_be_restored(self, since: LogOffset) -> bool:
        """A restored server lacks the last event that was synced, or has new events between that one and the offset."""
        store, last_event = self._store, since["witness"]
        # A router hides restarts, so every sync looks for the event, for as long as the oplog has it.
        is_router = not store.process
        if (since["process"] == store.process and not is_router) or not last_event:
            return bool(since["process"] != store.process)
        last = last_event if is_router else since["time"]
        if last > store.now(self.table):
            return True
        try:
            with closing(store.events(self.table, last_event, last)) as events:
                times = (time for time, _ in events)
                return next(times, None) != last_event or any(time != last_event for time in times)
        except AdapterError as error:
            if error.context.get("code") != HISTORY_LOST:
                raise
            return not is_router


class _Changes(LogExtract, MongoExtract):
    def estimate_rows(self, query: Query) -> int:
        return self.log.count
