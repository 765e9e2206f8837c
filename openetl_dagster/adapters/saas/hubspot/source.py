"""Full reads use the list endpoint, which has no cap and no lag. Changes and backfills use the search."""

from datetime import UTC, datetime
from typing import Any

from openetl_dagster.adapters.api import Paging
from openetl_dagster.adapters.api.network.messages import read_error
from openetl_dagster.adapters.api.reading.paging import page_size
from openetl_dagster.adapters.api.reading.spans import CursorValue, to_param
from openetl_dagster.adapters.api.source import Call, Download, Fetch, Record, Records, Reply, Span
from openetl_dagster.adapters.saas.crm.fields import CrmSource
from openetl_dagster.adapters.saas.hubspot import HubSpotConfig
from openetl_dagster.types.records import dumps

_ID = "hs_object_id"
_SEARCH_PAGES = Paging(type="none", max_size=200)
# A search may have 3,000 characters in all. Longer lists of properties are read by id.
_LONGEST_NAMES = 2000
_IDS_AT_ONCE = 100
_INDEX_LAG_SECONDS = 30


class HubSpotSource(CrmSource[HubSpotConfig]):
    def pages(self, fetch: Fetch) -> Records:
        download = fetch.download
        names = [name for name in download.columns if name != "id"]
        asked = names if len(dumps(names)) <= _LONGEST_NAMES else [_ID]
        if groups := self._conditions(fetch):
            pages = self._search(download, groups, asked)
        else:
            pages = self.paged(download, self.call(download, Span(), {}).with_params({"properties": ",".join(asked)}))
        for rows in pages:
            yield rows if asked is names else self._read_by_id(download, [row["id"] for row in rows], names)

    def row(self, download: Download, record: Any) -> Record:
        values = record["properties"] | {"id": record["id"]}
        # A number or a time that was cleared comes as empty text.
        return {
            name: None if values.get(name) == "" and kind != "text" else values.get(name)
            for name, kind in download.columns.items()
        }

    def probe(self, table: str) -> str:
        download = self.config.download(table)
        newest = {"propertyName": download.cursor, "direction": "DESCENDING"}
        reply = self._post_search(download, {"properties": [download.cursor], "sorts": [newest], "limit": 100})
        changes = [(one["id"], one["properties"].get(download.cursor)) for one in self.records(download, reply)]
        return dumps([reply.get("total"), changes])

    def _conditions(self, fetch: Fetch) -> list[list[Record]]:
        """The search's filter groups. A record must match all filters of one group. Empty means a full read."""
        if fetch.window is None:
            since = fetch.span.since
            return [] if since is None else [[_compare(fetch.download.cursor, "GTE", since)]]
        column, start, end = fetch.window_column, fetch.window.since, fetch.window.until
        if fetch.download.columns.get(str(column)) != "timestamptz" or not isinstance(end, datetime):
            return []
        # A window that has only just ended is not in the index yet.
        if (age := (datetime.now(UTC) - end).total_seconds()) >= 0:
            self.client.limiter.sleep(_INDEX_LAG_SECONDS - age)
        if start is None:
            return [[_compare(column, "LT", end)], [{"propertyName": column, "operator": "NOT_HAS_PROPERTY"}]]
        return [[_compare(column, "GTE", start), _compare(column, "LT", end)]]

    def _search(self, download: Download, groups: list[list[Record]], names: list[str]) -> Records:
        """Each page is a new search for ids above the last one. That avoids the cap, and edits shift no rows."""
        body = {"properties": names, "sorts": [{"propertyName": _ID, "direction": "ASCENDING"}]}
        size, last = page_size(self.client, _SEARCH_PAGES), 0
        while True:
            above = [{"filters": [*group, _compare(_ID, "GT", last)]} for group in groups]
            reply = self._post_search(download, {**body, "filterGroups": above, "limit": size})
            records = self.records(download, reply)
            yield [self.row(download, record) for record in records]
            if not reply.get("paging.next.after"):
                return
            if not records or int(records[-1]["id"]) <= last:
                message = "HubSpot's search says that there are more records, and gives none with a higher id."
                raise read_error(message, retryable=True)
            last = int(records[-1]["id"])

    def _post_search(self, download: Download, body: Record) -> Reply:
        return self.client.send(Call(f"{download.path}/search", self.config.query_params, "POST", body, lane="search"))

    def _read_by_id(self, download: Download, ids: list[str], names: list[str]) -> list[Record]:
        rows: list[Record] = []
        for start in range(0, len(ids), _IDS_AT_ONCE):
            body = {"properties": names, "inputs": [{"id": id_} for id_ in ids[start : start + _IDS_AT_ONCE]]}
            reply = self.client.send(call := Call(f"{download.path}/batch/read", method="POST", json=body))
            # A record may have been deleted since it was listed.
            if any(error.get("category") != "OBJECT_NOT_FOUND" for error in reply.get("errors") or ()):
                raise self.client.failure(call, reply)
            rows += [self.row(download, record) for record in self.records(download, reply)]
        return rows


def _compare(name: str | None, operator: str, value: CursorValue) -> Record:
    return {"propertyName": name, "operator": operator, "value": str(to_param(value, "epoch_ms"))}
