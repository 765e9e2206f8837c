"""Fetches one endpoint to disk, and then serves it as a table."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import chain, islice
from typing import Any

from openetl_dagster.adapters.api.client import ApiConfigT, HttpError, open_client
from openetl_dagster.adapters.api.config import fill_path, fill_values, variables_in
from openetl_dagster.adapters.api.network.messages import ABSENT, Call, Reply, dig
from openetl_dagster.adapters.api.reading.paging import Pages, Record, number_at, paginate, records_at
from openetl_dagster.adapters.api.reading.shifts import rechecked
from openetl_dagster.adapters.api.reading.spans import Records, Span, bound_params, read_span
from openetl_dagster.adapters.api.reading.table import RecordTable
from openetl_dagster.adapters.api.reading.watermarks import ApiPosition, Counts, next_watermark, span_to_read
from openetl_dagster.adapters.api.service import Download, Parent
from openetl_dagster.adapters.api.writing.sent_rows import Copies, digest
from openetl_dagster.adapters.strategies.fetched import FetchedExtract
from openetl_dagster.config.filters import Filter
from openetl_dagster.config.pipeline import SourceConnector
from openetl_dagster.core.adapter import Connection
from openetl_dagster.core.source import ChangedRows, Extract, NoChanges, ReadRequest, RowRange, Source, TableSchema
from openetl_dagster.types.columns import require_column
from openetl_dagster.types.errors import AdapterError, ErrorCode, invalid_config
from openetl_dagster.types.records import dumps

_PROBED_PAGES = 50


@dataclass
class Fetch:
    """One read of an endpoint. `pages` goes by its first fields, and may change the later ones."""

    download: Download
    # The cursor's values that are wanted: since the last sync, less the lookback, or those of a backfill.
    span: Span = field(default_factory=Span)
    # A backfill's times, and their column. Rows outside them are dropped later.
    window: Span | None = None
    window_column: str | None = None
    # Set where nothing else decides which rows count, so that reading more is a waste.
    limit: int | None = None
    # When the last sync started. None means that all rows are wanted.
    last_started: datetime | None = None
    started: datetime = field(default_factory=lambda: datetime.now(UTC))
    # Takes the keys of rows that are gone. It does nothing without `cdc.include_deletes`.
    delete: Callable[[Sequence[Record]], None] = lambda keys: None
    # Takes the keys of rows that no longer match what the server was asked for. They leave in any case.
    leave: Callable[[Sequence[Record]], None] = lambda keys: None

    # JSON data of the adapter's own, as the last sync left it.
    state: dict[str, Any] = field(default_factory=dict)
    # Whether the pages hold every row. By default, whether all were wanted.
    is_whole: bool | None = None
    # The target's rows that the pages replace, so that those which are missing go.
    replaces: Filter | None = None
    has_more: bool = False


class ApiSource(Source[ApiConfigT]):
    def __init__(self, connection: Connection[ApiConfigT]) -> None:
        super().__init__(connection)
        self.client = open_client(connection, self.resources)
        self.client.pace.warn = self.warn
        self.cdc = connection.pipeline.cdc if connection.pipeline else None
        self._sizes: dict[str, set[int]] = defaultdict(set)
        connector = connection.connector
        self.connector = connector if isinstance(connector, SourceConnector) else SourceConnector(adapter_id="http")

    # A vendor's subclass overrides some of the next six.

    def download(self, table: str) -> Download:
        """May ask the service, as for the account's own columns."""
        download = self.config.download(table)
        cursor = download.cursor or (self.cdc.tracking_column if self.cdc else None)
        return replace(download, key=self.config.key_of(table, self.connector.fields), cursor=cursor)

    def pages(self, fetch: Fetch) -> Records:
        """Lists of rows. A key may come twice, and then the later row counts."""
        if fetch.download.parent is None:
            yield from self.listing(fetch.download, fetch.span)
        else:
            yield from self._children(fetch, fetch.download.parent)

    def parents(self, fetch: Fetch) -> Records:
        """All of them, since a child can change while its parent does not."""
        assert fetch.download.parent is not None
        return self.pages(Fetch(self.download(fetch.download.parent.endpoint)))

    def call(self, download: Download, span: Span, parent: Mapping[str, Any]) -> Call:
        """The request for the first page."""
        values = self.config.values() | dict(parent)
        is_own = download.id == self.connection.endpoint
        try:
            path = fill_path(download.path, values)
        except ValueError as error:
            raise AdapterError(f"{download.id}: {error}.", ErrorCode.DOWNLOAD_FAILED) from None
        params = fill_values(download.params, values) | (self.config.query_params if is_own else {})
        call = Call(path, params, download.method, fill_values(download.body, parent), lane=download.lane)
        in_body = bool(download.paging and download.paging.in_body)
        return call.with_params(bound_params(download.bounds, span), in_body=in_body)

    def records(self, download: Download, reply: Reply) -> list[Any]:
        return records_at(reply, download.records, may_lack=download.may_lack_records)

    def row(self, download: Download, record: Any) -> Record:
        """Its values are as JSON gives them."""
        return record if isinstance(record, dict) else {"value": record}

    def listing(self, download: Download, span: Span, parent: Mapping[str, Any] | None = None) -> Records:
        """The rows of one list, through all its pages and spans."""
        return read_span(
            download.bounds, span, lambda part: self.paged(download, self.call(download, part, parent or {}), parent)
        )

    def paged(self, download: Download, call: Call, added: Mapping[str, Any] | None = None) -> Records:
        with closing(self.replies(download, call)) as pages:
            for page in pages:
                rows = [self.row(download, record) for record in page.records]
                yield [_with_parent(row, added) for row in rows] if added else rows

    def replies(self, download: Download, call: Call) -> Pages:
        """The pages of one list, and then the records that a change during the read made them skip."""
        read = partial(self.read_pages, download, call)
        return rechecked(read, download.paging, download.key, partial(self.total, download), self._sizes[download.id])

    def read_pages(self, download: Download, call: Call) -> Pages:
        return paginate(self.client, call, download.paging, partial(self.records, download))

    def total(self, download: Download, reply: Reply) -> int | None:
        """How many records the list has, if the reply says."""
        return number_at(reply, download.paging.total if download.paging else None)

    def check(self) -> None:
        if self.config.service.ping:
            self.client.send(Call(self.config.service.ping))
        else:
            self._sample(self.download(self.tables()[0]))

    def tables(self) -> list[str]:
        try:
            return self.config.source_tables(self.connection.endpoint)
        except ValueError as error:
            raise invalid_config(f"{error}.") from None

    def require(self, tables: Sequence[str]) -> None:
        """Asking for an endpoint costs a request, so a missing one shows only when it is read."""

    def describe(self, tables: Sequence[str]) -> dict[str, TableSchema]:
        return {table: self.sampled_schema(table) for table in tables}

    def sampled_schema(self, table: str) -> TableSchema:
        download = self.download(table)
        with closing(RecordTable((), download.columns, None, None)) as sample:
            sample.add([] if download.columns and not download.strict else self._sample(download))
            sample.flush()
            return self._schema(sample, download)

    def extract(self, requests: Sequence[ReadRequest], resources: ExitStack) -> list[Extract]:
        return [self._extract(request, resources) for request in requests]

    def _extract(self, request: ReadRequest, resources: ExitStack) -> Extract:
        download = self.download(request.table)
        deletes = bool(self.cdc and self.cdc.include_deletes)
        before = ApiPosition.of(request.position) if download.reports_deletes or not deletes else None
        table = RecordTable(
            download.key, download.columns, request.known_columns, request.on_bad_row, strict=download.strict
        )
        resources.callback(table.close)
        fetch = self._fetch(download, request, before)
        fetch.delete = table.delete if deletes else fetch.delete
        fetch.leave = table.delete
        counts = Counts(download)
        with closing(self.pages(fetch)) as pages:
            for rows in pages:
                counts.add(rows)
                table.add(rows)
                if fetch.limit is not None and len(table) >= fetch.limit and not download.keeps_limit:
                    break
        table.flush()
        is_whole = fetch.is_whole
        if is_whole is None:
            is_whole = fetch.span == Span() and fetch.last_started is None and fetch.window is None
        deletes_missing = fetch.replaces is not None or (deletes and (is_whole or fetch.window is not None))
        started = fetch.started - timedelta(seconds=self.client.lag)
        watermark = next_watermark(table, download, self.cdc, before, started) if not request.window else None
        watermark = counts.capped(watermark, before, fetch.state)
        was_quiet = before is not None and before.watermark == watermark
        position = ApiPosition(watermark=watermark, started=started, was_quiet=was_quiet, state=fetch.state)
        extract = FetchedExtract(self._schema(table, download), table, is_current=True)
        extract.progress = request.advanced(table.schema, position.model_dump(mode="json"), watermark)
        if fetch.replaces is not None:
            extract.covers = RowRange(fetch.replaces)
        elif not len(table) and not deletes_missing and request.position is not None:
            extract.covers = NoChanges()
        elif not is_whole:
            extract.covers = ChangedRows()
        extract.deletes, extract.has_more = "missing" if deletes_missing else "listed", fetch.has_more
        extract.cursor = download.cursor if download.cursor in table.schema.names else None
        since = fetch.span.since if isinstance(fetch.span.since, datetime) and not is_whole else None
        extract.times = None if fetch.has_more else (since, None)
        return extract

    def probe(self, table: str) -> str:
        download = self.download(table)
        if download.probe is not None:
            reply = self.client.send(self.call(download, Span(), {}).with_params(download.probe))
            return hashlib.sha256(dumps(self.records(download, reply)).encode()).hexdigest()
        if download.paging:
            # A shift is a change, which the answer shows anyway.
            download = replace(download, paging=download.paging.model_copy(update={"recheck": False}))
        # The bound moves once an hour and is part of the answer, so a change that no probe saw waits no longer.
        hour = datetime.now(UTC).replace(minute=0, second=0, microsecond=0)
        span = Span(hour - timedelta(hours=1)) if self.narrows_by_time(download) else Span()
        seen = hashlib.sha256(str(span.since).encode())
        with closing(self.pages(Fetch(download, span))) as pages:
            for rows in islice(pages, _PROBED_PAGES):
                seen.update(dumps(rows).encode())
            if next(pages, None) is not None and span.since is None:
                raise invalid_config(
                    f"A sensor would have to read over {_PROBED_PAGES} pages of {table}. Use a schedule."
                )
        return seen.hexdigest()

    def narrows_by_time(self, download: Download) -> bool:
        return download.cursor is not None and download.bounds is not None

    def _children(self, fetch: Fetch, parent: Parent) -> Records:
        download, lacking = fetch.download, Counter[str]()
        sent = set(variables_in([download.params, download.body]))

        def children(place: int, values: Record) -> Iterator[list[Record]]:
            try:
                # A parameter with no value would be left out, and the API would give the records of all parents.
                if empty := [name for name, value in values.items() if name in sent and value is None]:
                    raise AdapterError(f'{download.id}: "{empty[0]}" has no value.', ErrorCode.DOWNLOAD_FAILED)
                yield from self.listing(download, fetch.span, values)
            except AdapterError as error:
                is_missing = isinstance(error, HttpError) and error.reply.status == 404
                if is_missing and parent.skip_not_found:
                    lacking[download.id] += 1
                    return
                advice = " To pass over such parents, set parent.skip_not_found." * is_missing
                said = f"{error} The parent is record {place:,} of {parent.endpoint}{self._shown(values)}.{advice}"
                raise AdapterError(said, error.code, retryable=error.retryable, context=error.context) from None

        def started(numbered: tuple[int, Record]) -> Iterator[list[Record]]:
            # Only the first page is fetched ahead, so that a large family never waits in memory.
            pages = children(*numbered)
            return chain([next(pages, [])], pages)

        with (
            closing(self._parent_values(fetch, parent)) as parents,
            closing(self.client.each(started, enumerate(parents, 1))) as families,
        ):
            yield from chain.from_iterable(families)
        if count := lacking[download.id]:
            self.warn(f"{download.id}: the API answered 404 for {count:,} of the records of {parent.endpoint}.")

    def _parent_values(self, fetch: Fetch, parent: Parent) -> Generator[Record, None, None]:
        """A parent that comes twice, where pages shift or spans overlap, must not bring its children twice."""
        key = self.config.key_of(parent.endpoint, ())
        with closing(self.parents(fetch)) as pages, closing(Copies()) as copies:
            for row in chain.from_iterable(pages):
                values = {name: dig(row, path) for name, path in parent.fields.items()}
                if missing := [parent.fields[name] for name, value in values.items() if value is ABSENT]:
                    raise invalid_config(f'A record of {parent.endpoint} has no "{missing[0]}".')
                if not key or copies.count(digest([values, [row.get(name) for name in key]])) == 1:
                    yield values

    def _shown(self, values: Record) -> str:
        pipeline = self.connection.pipeline
        if pipeline and (pipeline.source.masking or pipeline.target.masking):
            return ""
        return f" ({', '.join(f'{name} = {dumps(value)[:100]}' for name, value in values.items())})"

    def _fetch(self, download: Download, request: ReadRequest, before: ApiPosition | None) -> Fetch:
        connector, pipeline = self.connector, self.connection.pipeline
        fetch = Fetch(download)
        if download.keeps_limit or not (connector.filters or connector.sort or connector.limit is None):
            fetch.limit = connector.limit and connector.limit + connector.pagination.page_offset_key
        if request.window and pipeline and pipeline.partitions:
            fetch.window = Span(request.window.start, request.window.end)
            fetch.window_column = pipeline.partitions.column or download.cursor
            if fetch.window_column == download.cursor:
                fetch.span = _widened(fetch.window, download)
        elif self.cdc and download.cursor:
            floor = None if request.full_refresh or self.cdc.include_deletes else self.cdc.last_sync
            fetch.span = span_to_read(download, self.cdc, before, floor, request.known_columns)
        if before:
            fetch.last_started, fetch.state = before.started, dict(before.state)
        return fetch

    def _sample(self, download: Download) -> Sequence[Record]:
        with closing(self.pages(Fetch(download, limit=1))) as pages:
            return next(pages, [])

    def _schema(self, table: RecordTable, download: Download) -> TableSchema:
        schema = table.schema
        if not len(table) and not set(download.key) <= set(schema.names):
            return TableSchema(schema)
        return TableSchema(schema, tuple(require_column(schema.names, name, "config.key") for name in download.key))


def _with_parent(row: Record, parent: Mapping[str, Any]) -> Record:
    for name, value in parent.items():
        if row.get(name) is not None and str(row[name]) != str(value):
            raise invalid_config(f'The records have a "{name}" of their own. Give the parent\'s field another name.')
    return {**parent, **{name: value for name, value in row.items() if value is not None or name not in parent}}


def _widened(window: Span, download: Download) -> Span:
    """A time with no zone is in the partitions' own, which the API may not share."""
    zoned = download.columns.get(str(download.cursor), "").startswith(("epoch", "timestamptz"))
    margin = timedelta(0) if zoned else timedelta(days=1)
    assert isinstance(window.until, datetime) and not isinstance(window.since, int)
    return Span(window.since and window.since - margin, window.until + margin)
