"""A connector as a source. Each stream is read by a process of its own, with a state of its own."""

import gc
import time
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any, TypeVar

import pyarrow as pa

from openetl_dagster.adapters.connectors.buffer import DELETE_MARKS, StreamBuffer
from openetl_dagster.adapters.connectors.calls import Caller
from openetl_dagster.adapters.connectors.columns import declared_schema
from openetl_dagster.adapters.connectors.config import ConnectorConfig
from openetl_dagster.adapters.connectors.settings import Settings
from openetl_dagster.adapters.strategies.fetched import FetchedExtract
from openetl_dagster.config.problems import suggest
from openetl_dagster.core.adapter import Connection
from openetl_dagster.core.source import ChangedRows, Extract, NoChanges, ReadRequest, Source, TableSchema
from openetl_dagster.core.state import Stored
from openetl_dagster.runtime.store import open_store
from openetl_dagster.sql.duckdb.changes import ChangeSet
from openetl_dagster.types.columns import INSTANTS, family
from openetl_dagster.types.errors import AdapterError, ErrorCode
from openetl_dagster.types.records import dumps, loads

ConnectorConfigT = TypeVar("ConnectorConfigT", bound=ConnectorConfig)
# Connectors sit out rate limits in silence.
DEFAULT_PATIENCE = timedelta(minutes=30)
_CATALOG_SECONDS = 600
_OBJECTS_BEFORE_COLLECTING = 100_000


@dataclass(frozen=True)
class Stream:
    name: str
    namespace: str | None
    json_schema: Any
    key: tuple[str, ...]
    # As the connector described it.
    entry: dict[str, Any]


@dataclass(frozen=True)
class Reading:
    """How a stream is asked for."""

    # Whether its states are kept and handed back.
    is_incremental: bool
    cursor: str | None
    catalog: dict[str, Any]


class StreamPosition(Stored):
    # As JSON text, which keeps every digit.
    state: str
    # Whether rows came after that state, and so will come again.
    is_behind: bool = False
    # A digest of the fetch. Many connectors send their last rows again when nothing is new.
    rows: str | None = None


@dataclass
class _Discovery:
    streams: list[Stream]
    made: float = field(default_factory=time.monotonic)
    used_by: set[tuple[str, str]] = field(default_factory=set)


# The streams of one run share a discovery. Connectors drop fields that an old catalog lacks, so none uses it twice.
_discoveries: dict[tuple[object, ...], _Discovery] = {}


class ConnectorSource(Source[ConnectorConfigT]):
    def __init__(self, connection: Connection[ConnectorConfigT]) -> None:
        super().__init__(connection)
        store = self.resources.enter_context(closing(open_store(connection.directory)))
        secrets = connection.credentials.model_extra if connection.credentials else {}
        is_set = connection.connector is not None and "timeout" in connection.connector.model_fields_set
        patience = connection.timeout if is_set else DEFAULT_PATIENCE
        settings = Settings(self.config, secrets, store)
        self.caller = Caller(self.config, connection.directory, settings, patience, self.log)
        self._found: _Discovery | None = None
        self._warned: set[str] = set()

    @abstractmethod
    def discover(self) -> list[Stream]: ...

    @abstractmethod
    def reading(self, stream: Stream, tracking_column: str | None, *, incremental: bool) -> Reading:
        """Incremental only if that is asked for and the stream can be."""

    @abstractmethod
    def fetch(self, stream: Stream, reading: Reading, state: Any, buffer: StreamBuffer) -> bool:
        """Feeds the buffer, or raises. Gives whether the connector says that all other rows are gone."""

    def log(self, text: str) -> None:
        if self.connection.trace and not self.caller.is_discreet:
            self.connection.trace(f"{self.config.label}: {self.caller.quoted(text)}")

    def warn_once(self, message: str) -> None:
        if message not in self._warned and len(self._warned) < 100:
            self._warned.add(message)
            self.warn(message)

    def refuse_strangers(self, stream: Stream, names: set[str], buffer: StreamBuffer) -> None:
        """Rows that came under another name must not pass for an empty stream."""
        if names and not buffer.received:
            raise AdapterError(
                f'{self.config.label} was asked for "{stream.name}", and sent records of "{min(names)}", which its '
                "catalog lacks. Remove the setting that renames streams.",
                ErrorCode.DOWNLOAD_FAILED,
            )

    @property
    def streams(self) -> list[Stream]:
        return self._discovery(None).streams

    def tables(self) -> list[str]:
        return list(self._by_name(self.streams))

    def describe(self, tables: Sequence[str]) -> dict[str, TableSchema]:
        streams = {table: self._stream(table) for table in tables}
        return {table: _table_schema(declared_schema(one.json_schema), one.key) for table, one in streams.items()}

    def extract(self, requests: Sequence[ReadRequest], resources: ExitStack) -> list[Extract]:
        # The next read asks the connector for its catalog again.
        resources.callback(setattr, self, "_found", None)
        return [self._extract(request, resources) for request in requests]

    def _extract(self, request: ReadRequest, resources: ExitStack) -> Extract:
        stream, cdc = self._stream(request.table), None if request.window else request.cdc
        compares = bool(cdc and cdc.include_deletes)
        reading = self.reading(
            stream, cdc.tracking_column if cdc else None, incremental=cdc is not None and not compares
        )
        before = None
        if request.position and reading.is_incremental:
            before = StreamPosition.parse(dumps(request.position), f"The state of {request.table}")
        buffer, failure, supersedes = self._buffer(stream, request, resources), None, False
        if before and self._needs_all_rows(request, reading, buffer):
            before = None
        state = before and loads(before.state.encode())
        try:
            with _seldom_collecting():
                supersedes = self.fetch(stream, reading, state, buffer)
        except AdapterError as error:
            moved = reading.is_incremental and buffer.covered is not None and buffer.state not in (None, state)
            # A full refresh empties the table, and so takes all rows or none.
            if not moved or buffer.has_lost_records or request.full_refresh or request.dry_run:
                raise
            failure = error
        buffer.finish(at_checkpoint=failure is not None)
        changes = buffer.store
        changes.version = _version(changes.schema, reading.cursor)
        after = self._position(buffer, before, is_cut=failure is not None) if reading.is_incremental else None
        is_whole = before is None and failure is None
        # With nothing to tell rows apart by, one that comes after a state is new even if it equals an old one.
        repeats = before is None or before.is_behind or bool(reading.cursor or changes.key)
        is_echo = bool(repeats and before and after and after.rows and after.rows == before.rows)
        extract = FetchedExtract(_table_schema(changes.schema, changes.key), changes, is_current=False)
        extract.progress = request.advanced(changes.schema, after.model_dump() if after else None)
        if before is not None and (is_echo or not len(changes)):
            extract.covers = NoChanges()
        elif not is_whole:
            extract.covers = ChangedRows(repeats)
        extract.deletes = "missing" if is_whole and (compares or supersedes) else "listed"
        extract.cursor, extract.failure = changes.version, failure
        return extract

    def _needs_all_rows(self, request: ReadRequest, reading: Reading, buffer: StreamBuffer) -> bool:
        """Whether the catalog has a new field, whose values in older rows only a read with no state brings."""
        names, connector = buffer.store.schema.names, self.connection.connector
        if (known := request.known_columns) is None or (connector and connector.fields):
            return False
        if not (new := [name for name in names if name not in known.names]):
            return False
        # Without its state, a stream that follows a log would never tell of the latest deletes.
        if buffer.store.key and buffer.applies_deletes and reading.cursor and set(names).isdisjoint(DELETE_MARKS):
            self.warn(f'{request.table} has the new field "{new[0]}", so all its rows are read again.')
            return True
        self.warn(
            f'{request.table} has the new field "{new[0]}". It is NULL in older rows until a run with --full-refresh.'
        )
        return False

    def _position(self, buffer: StreamBuffer, before: StreamPosition | None, *, is_cut: bool) -> StreamPosition | None:
        has_state = buffer.covered is not None
        if buffer.state is None if has_state else before is None:
            return None
        was_behind = before is not None and before.is_behind
        return StreamPosition(
            state=before.state if before and not has_state else dumps(buffer.state),
            is_behind=was_behind
            if is_cut
            else buffer.received > (buffer.covered or 0) or (was_behind and not has_state),
            # The digest of a few rows would let a masked value be guessed.
            rows=None if is_cut or self.caller.is_discreet else buffer.digest.hexdigest(),
        )

    def _buffer(self, stream: Stream, request: ReadRequest, resources: ExitStack) -> StreamBuffer:
        pipeline, declared = self.connection.pipeline, declared_schema(stream.json_schema)
        key, applies_deletes = stream.key, True
        if pipeline:
            source, target = pipeline.source, pipeline.target
            self.caller = replace(self.caller, is_discreet=bool(source.masking or target.masking))
            applies_deletes = target.mode != "append" and not target.shared
            if not key and target.upsert and not (source.transform or target.transform):
                key = target.upsert.keys if set(target.upsert.keys) <= set(declared.names) else ()
        changes = resources.enter_context(closing(ChangeSet(key, request.known_columns)))
        return StreamBuffer(
            changes, declared, applies_deletes=applies_deletes, on_bad_row=request.on_bad_row, warn=self.warn_once
        )

    def _stream(self, table: str) -> Stream:
        streams = self._discovery(table).streams
        named = self._by_name(streams)
        if stream := named.get(table) or next((one for one in streams if _qualified(one) == table), None):
            return stream
        alike = [name for name, one in named.items() if one.name == table]
        hint = f"Name one of: {', '.join(alike)}." if alike else suggest(table, named)
        raise AdapterError(f'{self.config.label} has no stream "{table}". {hint}', ErrorCode.NOT_FOUND)

    def _discovery(self, table: str | None) -> _Discovery:
        place = (type(self), self.connection.directory, self.caller.settings.identity, self.config.streams)
        user = (self.connection.pipeline.id if self.connection.pipeline else "", table or "")
        if self._found is None:
            found = _discoveries.get(place) if table else None
            if found is None or user in found.used_by or time.monotonic() - found.made > _CATALOG_SECONDS:
                found = _discoveries[place] = _Discovery(self.discover())
            self._found = found
        self._found.used_by.add(user)
        return self._found

    @staticmethod
    def _by_name(streams: list[Stream]) -> dict[str, Stream]:
        counts = Counter(stream.name for stream in streams)
        return {stream.name if counts[stream.name] == 1 else _qualified(stream): stream for stream in streams}


@contextmanager
def _seldom_collecting() -> Iterator[None]:
    """Records hold no cycles, but a batch of them sets off the collector again and again."""
    usual = gc.get_threshold()
    if not 0 < usual[0] < _OBJECTS_BEFORE_COLLECTING:
        yield
        return
    gc.set_threshold(_OBJECTS_BEFORE_COLLECTING, *usual[1:])
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def _table_schema(columns: pa.Schema, key: tuple[str, ...]) -> TableSchema:
    return TableSchema(columns, key if set(key) <= set(columns.names) else ())


def _qualified(stream: Stream) -> str:
    return f"{stream.namespace}.{stream.name}" if stream.namespace else stream.name


def _version(schema: pa.Schema, cursor: str | None) -> str | None:
    """Text may sort in any way, so there the order of arrival decides."""
    if cursor not in schema.names or pa.types.is_decimal256(type_ := schema.field(cursor).type):
        return None
    return cursor if family(type_) in (*INSTANTS, "integer", "decimal", "float") else None
