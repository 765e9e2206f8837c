"""A collection's change stream, and its documents as they were at one time."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from functools import cached_property
from time import monotonic
from typing import Any

from bson import Timestamp
from pymongo import ReadPreference
from pymongo.read_concern import ReadConcern

from openetl_dagster.adapters.documents.codec import Document
from openetl_dagster.adapters.documents.inference import ID, TableStats
from openetl_dagster.adapters.documents.mongodb import MongoConfig, queries
from openetl_dagster.adapters.documents.mongodb.client import MEMBERS_SECONDS, reading, translated
from openetl_dagster.adapters.documents.mongodb.reader import MongoReader
from openetl_dagster.core.adapter import Connection
from openetl_dagster.types.errors import AdapterError, ErrorCode

HISTORY_LOST = 286
# The snapshot is too old, or older than a change of the collection's indexes.
NO_SNAPSHOT = (239, 246)
# MongoDB 5.0, the first to read a snapshot outside a transaction.
_OLDEST_WIRE_VERSION = 13
_NAMES_ONLY = [{"$project": {"operationType": 1, "clusterTime": 1, "documentKey": 1}}]


class ChangeStreamReader(MongoReader):
    """Adds the change stream and snapshot reads. Each time is a cluster time, packed into one number."""

    def __init__(self, connection: Connection[MongoConfig], *, follows: bool) -> None:
        super().__init__(connection)
        if follows:
            # No read may be older than the stream, or see a write that is yet to be rolled back.
            self._database = self._database.with_options(None, ReadPreference.PRIMARY, None, ReadConcern("majority"))
            self.reads_primary = True

    @property
    def process(self) -> str:
        """Changes with a restart or a new primary. A router says nothing about the servers behind it."""
        return "" if self._is_router else str(self._hello["topologyVersion"]["processId"])

    def end_read(self) -> None:
        vars(self).pop("_hello", None)

    def server_problems(self) -> Iterator[str]:
        if self._hello["maxWireVersion"] < _OLDEST_WIRE_VERSION:
            yield "The log needs MongoDB 5.0 or later."
        if not self._has_streams:
            yield "Only a replica set has change streams. Start mongod with --replSet rs0, and run: rs.initiate()"

    def table_problems(self, table: str) -> Iterator[str]:
        entry = self._entry(table) or {}
        if entry.get("type") != "collection" or entry["options"].get("capped"):
            yield f'"{table}" is a view, a time series or capped. Use cdc.tracking_column.'
            return
        try:
            if self._has_streams:
                with translated():
                    self._database[table].watch(_NAMES_ONLY).close()
        except AdapterError as error:
            if error.code != ErrorCode.AUTHENTICATION_FAILED:
                raise
            (login,) = self._database.command("connectionStatus")["authInfo"]["authenticatedUsers"]
            grant = f"grantRolesToUser({login['user']!r}, [{{role: 'read', db: {self._database.name!r}}}])"
            yield f'The user may not watch "{table}". Run: db.getSiblingDB({login["db"]!r}).{grant}'

    @reading
    def now(self, table: str) -> int:
        """The cluster's time. It waits until no write up to that time can be rolled back."""
        time = self._database.command("ping")["operationTime"]
        concern, limit = {"level": "majority", "afterClusterTime": time}, MEMBERS_SECONDS * 1000
        self._database.command("find", table, limit=1, projection={ID: 1}, readConcern=concern, maxTimeMS=limit)
        return _number(time)

    def events(self, table: str, first: int, last: int) -> Generator[tuple[int, Document | None], None, None]:
        """Yields each event's time and document key. The key is None for an event about the whole collection."""
        self._trace(f"watch {table} from {first} to {last}")
        start, collection = _timestamp(first), self._database[table]
        with translated(), collection.watch(_NAMES_ONLY, start_at_operation_time=start, max_await_time_ms=10) as stream:
            reached, moved_at = 0, monotonic()
            while stream.alive:
                if (event := stream.try_next()) is None:
                    # After its first byte, a token starts with the time up to which the server has looked.
                    if (looked := int((stream.resume_token or {})["_data"][2:18], 16)) >= last:
                        return
                    if looked > reached:
                        reached, moved_at = looked, monotonic()
                    elif monotonic() - moved_at > MEMBERS_SECONDS:
                        step = "Check that all members and shards are up."
                        raise AdapterError(f'The change stream of "{table}" stands still. {step}', ErrorCode.TIMEOUT)
                elif (time := _number(event["clusterTime"])) > last:
                    return
                else:
                    yield time, event.get("documentKey")

    def fetch(self, table: str, ids: Sequence[Any], time: int | None) -> Iterator[Document]:
        """The documents as they were at that time. With None, as they are now."""
        among: Document = {ID: {"$in": list(ids)}}
        query = {"$and": [among, self._custom]} if self._custom else among
        with translated(), self._database.cursor_command("find", table, filter=query, **self._at(time)) as found:
            yield from found

    @reading
    def field_stats_at(self, table: str, ids: Sequence[Any], time: int | None) -> TableStats:
        among: Document = {ID: {"$in": list(ids)}}
        # The collection's own collation could take two names for one.
        options: Document = {"collation": {"locale": "simple"}} if self._is_collated(table) else {}
        query = {"$and": [among, self._custom]} if self._custom and not options else among
        stages = [{"$match": query}, *queries.stats_stages()]
        options |= self._at(time)
        rows = self._database.cursor_command("aggregate", table, pipeline=stages, cursor={}, **options)
        return queries.stats_of(rows)

    def _at(self, time: int | None) -> Document:
        concern = {"level": "snapshot", "atClusterTime": _timestamp(time)} if time else {"level": "majority"}
        return {"readConcern": concern, "codec_options": self._database.codec_options}

    @cached_property
    @reading
    def _hello(self) -> Mapping[str, Any]:
        return self._database.command("hello")

    @property
    def _is_router(self) -> bool:
        return self._hello.get("msg") == "isdbgrid"

    @property
    def _has_streams(self) -> bool:
        return self._is_router or "setName" in self._hello


def _number(time: Timestamp) -> int:
    return time.time << 32 | time.inc


def _timestamp(number: int) -> Timestamp:
    return Timestamp(*divmod(number, 2**32))
