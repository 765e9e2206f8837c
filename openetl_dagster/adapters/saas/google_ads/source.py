"""Runs a query over the days that are due. They replace the target's, since a restated row can vanish."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import date, datetime, timedelta
from functools import cached_property
from itertools import chain
from typing import Any

from openetl_dagster.adapters.api.reading.paging import Record
from openetl_dagster.adapters.api.reading.spans import Records, Span
from openetl_dagster.adapters.api.reading.watermarks import parse_mark
from openetl_dagster.adapters.api.service import Download
from openetl_dagster.adapters.api.source import Fetch
from openetl_dagster.adapters.saas.google_ads import CUSTOMERS, ROW_ID, GoogleAdsConfig
from openetl_dagster.adapters.saas.google_ads.columns import column_type, identifying, row_id, value_of
from openetl_dagster.adapters.saas.google_ads.gaql import CHANGES, CHANGES_CAP, DAY, Gaql
from openetl_dagster.adapters.saas.source import SaasSource
from openetl_dagster.config.filters import Condition
from openetl_dagster.types.errors import AdapterError, ErrorCode, invalid_config

_ONE_DAY = timedelta(days=1)
# How long Google keeps a day's rows.
_KEPT_MONTHS = 37
_KEPT_DAYS = {"click_view": 90, "change_status": 90, "change_event": 30}
# Each query counts against the daily quota, but one that is too large times out.
_DAYS_AT_ONCE = 92


class GoogleAdsSource(SaasSource[GoogleAdsConfig]):
    def download(self, table: str) -> Download:
        download = self.config.download(table)
        if table == CUSTOMERS:
            return download
        query = self._query
        columns = {name: column_type(name) for name in (*query.fields, *filter(None, [query.clock]))}
        return replace(
            download,
            id=self.connection.endpoint,
            key=self.config.key or (ROW_ID,) * bool(self._identity),
            columns=columns | ({ROW_ID: "text"} if self._identity else {}),
            cursor=query.clock,
            lookback=_ONE_DAY if query.table in CHANGES else download.lookback,
        )

    def pages(self, fetch: Fetch) -> Records:
        download = fetch.download
        if download.id == CUSTOMERS:
            yield from super().pages(fetch)
            return
        fields = (*(name for name in download.columns if name != ROW_ID), *self._identity)
        query = replace(self._query, fields=fields)
        if self.cdc and not query.clock:
            fetch.replaces = Condition(field=download.key[0], operator="IS NOT NULL")
        for part in self._parts(fetch, query):
            yield from self._changes(download, part) if query.table in CHANGES else self._search(download, part)

    def row(self, download: Download, record: Any) -> Record:
        if download.id == CUSTOMERS:
            return {"resource_name": record, "id": record.rpartition("/")[2]}
        row = {name: value_of(record, name) for name in download.columns}
        return row | {ROW_ID: row_id(record, self._identity)} if self._identity else row

    def narrows_by_time(self, download: Download) -> bool:
        return download.cursor is not None

    @cached_property
    def _query(self) -> Gaql:
        try:
            return self.config.query(self.connection.endpoint, self.connector)
        except ValueError as error:
            raise invalid_config(f"{error}.") from None

    @cached_property
    def _identity(self) -> list[str]:
        """The fields that make `row_id`, where there is one."""
        pipeline = self.connection.pipeline
        return (
            identifying(self._query.fields, self._query.table)
            if pipeline and self.config.added_fields(pipeline)
            else []
        )

    def _parts(self, fetch: Fetch, query: Gaql) -> Iterator[Gaql]:
        bare, first, last = query.without_days()
        by_day = query.table == "click_view"
        if query.picks_own_days or not (query.clock or by_day or first or last):
            yield query
            return
        start = self._first_day(fetch, first)
        if self.cdc and query.clock == DAY:
            fetch.replaces = Condition(field=DAY, operator=">=", value=start.isoformat())
        # The account's own day may be ahead of ours.
        ends = [fetch.started.date() + _ONE_DAY, last, _day(fetch.span.until)]
        start, end = max(start, first or start), min(filter(None, ends))
        # Without the date among the fields, a row is a sum over the query's days.
        is_divisible = query.clock == DAY and not (query.order or query.limit)
        step = timedelta(days=1 if by_day else _DAYS_AT_ONCE) if by_day or is_divisible else end - start + _ONE_DAY
        while start <= end:
            stop = min(start + step - _ONE_DAY, end)
            if clock := CHANGES.get(query.table):
                yield bare.narrowed(f"{clock} >= '{start} 00:00:00'", f"{clock} <= '{stop} 23:59:59'")
            else:
                yield bare.narrowed(f"{DAY} BETWEEN '{start}' AND '{stop}'")
            start += step

    def _first_day(self, fetch: Fetch, bound: date | None) -> date:
        """Days that Google has dropped are never asked for in silence, so the target keeps them."""
        table, since = self._query.table, _day(fetch.span.since)
        oldest = _oldest_day(table, fetch.started.date())
        if fetch.last_started:
            if fetch.last_started.date() < oldest:
                self.warn(f"Google keeps {table} only from {oldest} on, which is after the last sync.")
            floor = _day(parse_mark(self.cdc.last_sync, "cdc.last_sync")) if self.cdc and self.cdc.last_sync else None
            return max(filter(None, (oldest, since, floor)))
        if fetch.window and fetch.window_column == self._query.clock:
            since = _day(fetch.window.since) or min(oldest, _day(fetch.window.until) or oldest)
        asked = max(filter(None, (since, bound)), default=oldest)
        # A total over days is kept for longer, so there Google decides.
        if asked < oldest and (self._query.clock or table in _KEPT_DAYS):
            raise invalid_config(f"Google keeps the days of {table} only from {oldest} on, so {asked} cannot be read.")
        return since or min(oldest, asked)

    def _search(self, download: Download, query: Gaql) -> Records:
        return self.paged(download, replace(self.call(download, Span(), {}), json={"query": str(query)}))

    def _changes(self, download: Download, query: Gaql) -> Records:
        """A result that reaches the cap goes on from its last second."""
        if query.limit:
            yield from self._search(download, query)
            return
        clock = CHANGES[query.table]
        part = query = replace(query, order=f"{clock} ASC", limit=CHANGES_CAP)
        while len(rows := list(chain.from_iterable(self._search(download, part)))) >= CHANGES_CAP:
            second = rows[-1][clock][:19]
            if rows[0][clock] >= second:
                message = (
                    f"{CHANGES_CAP:,} or more changes share the time {second}, which is Google's cap on one query."
                )
                raise AdapterError(f"{message} Narrow it with filters.", ErrorCode.DOWNLOAD_FAILED)
            yield [row for row in rows if row[clock] < second]
            part = query.narrowed(f"{clock} >= '{datetime.fromisoformat(second)}'")
        yield rows


def _oldest_day(table: str, today: date) -> date:
    """With a margin for the account's time zone."""
    if table in _KEPT_DAYS:
        return today - timedelta(days=_KEPT_DAYS[table] - 2)
    year, month = divmod(today.year * 12 + today.month - 1 - _KEPT_MONTHS, 12)
    return date(year, month + 1, 1) + timedelta(days=today.day + 1)


def _day(mark: object) -> date | None:
    return mark.date() if isinstance(mark, datetime) else None
