"""Reads Stripe's lists, and after that the objects that its events name."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import chain
from typing import Any

from openetl_dagster.adapters.api import Bounds
from openetl_dagster.adapters.api.config import fill_path
from openetl_dagster.adapters.api.digests import DiskCounter
from openetl_dagster.adapters.api.reading.paging import paginate, records_at
from openetl_dagster.adapters.api.reading.spans import bound_params
from openetl_dagster.adapters.api.source import Call, Download, Fetch, Record, Records, Span
from openetl_dagster.adapters.saas.source import SaasSource
from openetl_dagster.adapters.saas.stripe import PAGING, StripeConfig
from openetl_dagster.config.base import parse_duration

_CREATED = Bounds(since="created[gte]", until="created[lte]", format="epoch_s")
# Stripe keeps events for 30 days, and the oldest must outlast the read.
_EVENTS_LAST = timedelta(days=29)
_LOOKBACK = timedelta(hours=1)
# For each endpoint, the kinds of object whose events can change one of its rows, and the field with that row's id.
_CHANGED_BY = {
    "charges": {"charge": "id", "refund": "charge", "dispute": "charge"},
    "customers": {"customer": "id", "discount": "customer", "invoice": "customer"},
    "invoices": {"invoice": "id", "invoiceitem": "invoice", "credit_note": "invoice"},
    "products": {"product": "id"},
    "subscriptions": {"subscription": "id", "discount": "subscription", "invoice": "subscription"},
    "refunds": {"refund": "id"},
    "payment_intents": {"payment_intent": "id", "charge": "payment_intent"},
    "prices": {"price": "id", "plan": "id"},
}


class StripeSource(SaasSource[StripeConfig]):
    def pages(self, fetch: Fetch) -> Records:
        since = self._events_start(fetch)
        fetch.state["deletes"] = bool(self.cdc and self.cdc.include_deletes)
        if since is not None:
            yield from self._changes(fetch, since)
            return
        fetch.is_whole = fetch.window is None
        download = replace(fetch.download, bounds=_CREATED)
        span = fetch.window if fetch.window and fetch.window_column == "created" else Span()
        # The plain list of prices leaves out the archived ones.
        in_halves = download.id == "prices" and "active" not in self.config.query_params
        for params in ({"active": True}, {"active": False}) if in_halves else (download.params,):
            yield from self.listing(replace(download, params=params), span)

    def row(self, download: Download, record: Any) -> Record:
        for inner in record.values():
            if isinstance(inner, dict) and inner.get("object") == "list" and inner.get("has_more") is True:
                whole = list(self._all(Call(inner["url"].removeprefix("/v1"))))
                inner.update(data=whole, has_more=False)
        _drop_secrets(record)
        return dict(record)

    def probe(self, table: str) -> str:
        # Ten events, since those of the same second come in no fixed order.
        return " ".join(event["id"] for event in records_at(self.client.send(Call("/events", {"limit": 10})), "data"))

    def _events_start(self, fetch: Fetch) -> datetime | None:
        """The time to read events from. None if they would miss changes, so that all rows must be read."""
        if not (self.cdc and fetch.last_started) or (self.cdc.include_deletes and not fetch.state.get("deletes")):
            return None
        since = fetch.last_started - (_LOOKBACK if self.cdc.lookback is None else parse_duration(self.cdc.lookback))
        return since if fetch.started - since < _EVENTS_LAST else None

    def _changes(self, fetch: Fetch, since: datetime) -> Records:
        """Fetches each changed object, since an event's copy is in the account's API version and may be outdated."""
        download = fetch.download
        asked = [[one] if isinstance(one, str) else one for one in self.config.query_params.values()]
        params = {"expand[]": [path.removeprefix("data.") for path in chain.from_iterable(asked)]}

        def current(id_: str) -> tuple[str, Record | None]:
            reply = self.client.send(Call(fill_path(download.path + "/{id}", {"id": id_}), params, accept=(404,)))
            return id_, None if reply.status == 404 or reply.get("deleted") else self.row(download, reply.body)

        with closing(self.client.each(current, self._changed_ids(download, since))) as objects:
            for id_, row in objects:
                if row is None:
                    fetch.delete([{"id": id_}])
                # Lists leave out what a test clock made.
                elif not row.get("test_clock"):
                    yield [row]

    def _changed_ids(self, download: Download, since: datetime) -> Iterator[str]:
        # All event types are read, since Stripe filters by at most 20 and keeps adding new ones.
        with closing(DiskCounter()) as seen:
            for event in self._all(Call("/events", bound_params(_CREATED, Span(since)))):
                subject = event["data"]["object"]
                id_ = subject.get(_CHANGED_BY[download.id].get(subject.get("object"), ""))
                if isinstance(id_, str) and event["type"] != "invoice.upcoming" and seen.count(id_) == 1:
                    yield id_

    def _all(self, call: Call) -> Iterator[Record]:
        for page in paginate(self.client, call, PAGING, lambda reply: records_at(reply, "data")):
            yield from page.records


def _drop_secrets(value: Any) -> None:
    """A `client_secret` lets its holder complete the payment. Expanded objects have them too."""
    if isinstance(value, dict) and "object" in value:
        value.pop("client_secret", None)
    for inner in value.values() if isinstance(value, dict) else value:
        if isinstance(inner, dict | list):
            _drop_secrets(inner)
