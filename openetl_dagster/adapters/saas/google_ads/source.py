"""Runs a query over the days to sync. Its rows replace those days, since Google may remove a row later."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import date, datetime, timedelta
from functools import cached_property
from itertools import chain
from typing import Any

from openetl_dagster.adapters.api.network.messages import read_error
from openetl_dagster.adapters.api.reading.watermarks import parse_cursor
from openetl_dagster.adapters.api.source import Download, Fetch, Record, Records, Span
from openetl_dagster.adapters.saas.google_ads import CUSTOMERS, ROW_ID, GoogleAdsConfig
from openetl_dagster.adapters.saas.google_ads.columns import column_type, identifying, row_id, value_of
from openetl_dagster.adapters.saas.google_ads.gaql import CHANGES, CHANGES_CAP, DAY, Gaql
from openetl_dagster.adapters.saas.source import SaasSource
from openetl_dagster.config.filters import Condition
from openetl_dagster.types.errors import invalid_config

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
        query, endpoint = self._query, self.connection.endpoint
        columns = {name: column_type(name) for name in (*query.fields, *filter(None, [query.time_field]))}
        columns |= {ROW_ID: "text"} if self._identity else {}
        key = self.config.key or (ROW_ID,) * bool(self._identity)
        lookback = _ONE_DAY if query.table in CHANGES else download.lookback
        return replace(download, id=endpoint, key=key, columns=columns, cursor=query.time_field, lookback=lookback)

    def pages(self, fetch: Fetch) -> Records:
        download = fetch.download
        if download.id == CUSTOMERS:
            yield from super().pages(fetch)
            return
        fields = (*(name for name in download.columns if name != ROW_ID), *self._identity)
        query = replace(self._query, fields=fields)
        if self.cdc and not query.time_field:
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
        """The fields that `row_id` is made from. Empty if there is no `row_id`."""
        pipeline = self.connection.pipeline
        has_row_id = pipeline and self.config.added_fields(pipeline)
        return identifying(self._query.fields, self._query.table) if has_row_id else []

    def _parts(self, fetch: Fetch, query: Gaql) -> Iterator[Gaql]:
        bare, first, last = query.without_days()
        by_day = query.table == "click_view"
        if query.picks_own_days or not (query.time_field or by_day or first or last):
            yield query
            return
        start = self._first_day(fetch, first)
        if self.cdc and query.time_field == DAY:
            fetch.replaces = Condition(field=DAY, operator=">=", value=start.isoformat())
        # The account's own day may be ahead of ours.
        ends = [fetch.started.date() + _ONE_DAY, last, _day(fetch.span.until)]
        start, end = max(start, first or start), min(filter(None, ends))
        # Without the date among the fields, a row is a sum over the query's days.
        is_divisible = query.time_field == DAY and not (query.order or query.limit)
        step = timedelta(days=1 if by_day else _DAYS_AT_ONCE) if by_day or is_divisible else end - start + _ONE_DAY
        while start <= end:
            stop = min(start + step - _ONE_DAY, end)
            if time_field := CHANGES.get(query.table):
                yield bare.narrowed(f"{time_field} >= '{start} 00:00:00'", f"{time_field} <= '{stop} 23:59:59'")
            else:
                yield bare.narrowed(f"{DAY} BETWEEN '{start}' AND '{stop}'")
            start += step

    def _first_day(self, fetch: Fetch, bound: date | None) -> date:
        """Never a day that Google has dropped, since an empty result would delete that day in the target."""
        table, since = self._query.table, _day(fetch.span.since)
        oldest = _oldest_day(table, fetch.started.date())
        if fetch.last_started:
            if fetch.last_started.date() < oldest:
                self.warn(f"Google keeps {table} only from {oldest} on, which is after the last sync.")
            floor = _day(parse_cursor(self.cdc.last_sync, "cdc.last_sync")) if self.cdc and self.cdc.last_sync else None
            return max(filter(None, (oldest, since, floor)))
        if fetch.window and fetch.window_column == self._query.time_field:
            since = _day(fetch.window.since) or min(oldest, _day(fetch.window.until) or oldest)
        asked = max(filter(None, (since, bound)), default=oldest)
        # Google keeps totals over several days for longer, so for those it decides what is too old.
        if asked < oldest and (self._query.time_field or table in _KEPT_DAYS):
            raise invalid_config(f"Google keeps the days of {table} only from {oldest} on, so {asked} cannot be read.")
        return since or min(oldest, asked)

    def _search(self, download: Download, query: Gaql) -> Records:
        return self.paged(download, replace(self.call(download, Span(), {}), json={"query": str(query)}))

    def _changes(self, download: Download, query: Gaql) -> Records:
        """If a result reaches the cap, the next query starts at its last second."""
        if query.limit:
            yield from self._search(download, query)
            return
        time_field = CHANGES[query.table]
        part = query = replace(query, order=f"{time_field} ASC", limit=CHANGES_CAP)
        while len(rows := list(chain.from_iterable(self._search(download, part)))) >= CHANGES_CAP:
            second = rows[-1][time_field][:19]
            if rows[0][time_field] >= second:
                message = f"{CHANGES_CAP:,} or more changes share the time {second}"
                raise read_error(f"{message}, which is Google's cap on one query. Narrow it with filters.")
            yield [row for row in rows if row[time_field] < second]
            part = query.narrowed(f"{time_field} >= '{datetime.fromisoformat(second)}'")
        yield rows


def _oldest_day(table: str, today: date) -> date:
    """With a margin for the account's time zone."""
    if table in _KEPT_DAYS:
        return today - timedelta(days=_KEPT_DAYS[table] - 2)
    year, month = divmod(today.year * 12 + today.month - 1 - _KEPT_MONTHS, 12)
    return date(year, month + 1, 1) + timedelta(days=today.day + 1)


def _day(value: object) -> date | None:
    return value.date() if isinstance(value, datetime) else None
