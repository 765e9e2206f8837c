"""Reads an API that the user has described, and notices what the description leaves out."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from openetl_dagster.adapters.api.messages import Reply
from openetl_dagster.adapters.api.service import Download
from openetl_dagster.adapters.api.source import ApiSource
from openetl_dagster.adapters.api.spans import Records, Span
from openetl_dagster.adapters.api.watermarks import parse_mark
from openetl_dagster.adapters.files.readers.envelopes import data_among, is_envelope
from openetl_dagster.adapters.http.config import DETECT, HttpConfig
from openetl_dagster.core.errors import AdapterError, ErrorCode, invalid_config

_SIGN_OF_MORE = re.compile(r"(odata)?next(page|cursor|link|url|offset)?(token|url)?|has(more|next|nextpage)|more")
_SIGN_OF_TOTAL = re.compile(r"total(count|results|items|records)?|count")
_ABOUT_PAGES = ("meta", "links", "paging", "pagination", "pageinfo", "responsemetadata", "info")


class HttpSource(ApiSource[HttpConfig]):
    def download(self, table: str) -> Download:
        return replace(super().download(table), key=self.config.endpoint(table).key)

    def listing(self, download: Download, span: Span, parent: Mapping[str, Any] | None = None) -> Records:
        incremental = self.config.endpoint(download.id).incremental
        if span.since is None and incremental and incremental.start:
            span = replace(span, since=parse_mark(incremental.start, "incremental.start"))
        return super().listing(download, span, parent)

    def records(self, download: Download, reply: Reply) -> list[Any]:
        path = _records_path(reply.body) if download.records == DETECT else download.records
        records = super().records(replace(download, records=path), reply)
        paging = self.config.endpoint(download.id).paging
        if path and records and not reply.next_url:
            self._check_end(paging, reply, len(records))
        return records

    def narrows_by_time(self, download: Download) -> bool:
        # The tracking column may be a number, unless the settings speak of times.
        bounds = download.bounds
        return bounds is not None and bool({"format", "window"} & bounds.model_fields_set)

    def _check_end(self, paging: Any, reply: Reply, count: int) -> None:
        """A first page must never pass for the whole list."""
        if paging is None or (paging.type == "link" and not paging.read and "Link" not in reply.headers):
            if "Link" not in reply.headers and (sign := next(_signs_of_more(reply.body, count), None)):
                advice = "Set config.paging, or `paging: {type: none}` if one page is all that you want."
                raise invalid_config(f'The reply has "{sign}", so there seem to be more pages. {advice}')
        elif paging.read and not reply.get(paging.read) and not paging.more:
            sign = next(_signs_of_more(reply.body, None), None)
            if sign and not paging.read.startswith(sign):
                raise invalid_config(f'paging.read: the reply has no "{paging.read}", but it has "{sign}".')


def _records_path(body: Any) -> str:
    if not isinstance(body, dict):
        return ""
    data = data_among(body)
    if (body.get("error") or body.get("errors")) and len(data) <= 3:
        raise AdapterError("The reply reports an error, though its status is a success.", ErrorCode.DOWNLOAD_FAILED)
    lists = [name for name in data if isinstance(body[name], list) or (body[name] is None and len(data) == 1)]
    envelopes = [name for name in data if is_envelope(name) and isinstance(body[name], list | dict | None)]
    if len(data) == 1 and (lists or envelopes):
        return _deeper(body, data[0])
    if len(envelopes) == 1 and "id" not in body:
        return _deeper(body, envelopes[0])
    if "id" not in body and (tables := [name for name in lists if body[name] and isinstance(body[name][0], dict)]):
        raise invalid_config(
            f'Set config.records: "{tables[0]}" for that list, or "" if the whole reply is one record.'
        )
    return ""


def _deeper(body: dict[str, Any], name: str) -> str:
    inner = _records_path(body[name])
    return f"{name}.{inner}" if inner else name


def _signs_of_more(body: Any, count: int | None, prefix: str = "") -> Iterator[str]:
    for name, value in body.items() if isinstance(body, dict) else ():
        plain = re.sub(r"[\W_]", "", name.lower())
        if plain in _ABOUT_PAGES or (is_envelope(name) and isinstance(value, dict) and "id" not in value):
            yield from _signs_of_more(value, count, f"{prefix}{name}.")
        elif (value and _SIGN_OF_MORE.fullmatch(plain)) or (
            count is not None and type(value) is int and value > count and _SIGN_OF_TOTAL.fullmatch(plain)
        ):
            yield prefix + name
