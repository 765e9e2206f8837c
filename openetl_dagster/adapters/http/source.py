"""Reads an API that the user has described, and notices what the description leaves out."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

from openetl_dagster.adapters.api.messages import ABSENT, Call, Reply, dig
from openetl_dagster.adapters.api.paging import Page, Pages
from openetl_dagster.adapters.api.service import Download, Paging
from openetl_dagster.adapters.api.source import ApiSource
from openetl_dagster.adapters.api.spans import Records, Span
from openetl_dagster.adapters.api.watermarks import parse_mark
from openetl_dagster.adapters.files.readers.envelopes import data_among
from openetl_dagster.adapters.http.config import DETECT, HttpConfig
from openetl_dagster.adapters.http.replies import failure_in, records_path, signs_of_more, stated_total
from openetl_dagster.core.adapter import Connection
from openetl_dagster.core.errors import invalid_config


class HttpSource(ApiSource[HttpConfig]):
    def __init__(self, connection: Connection[HttpConfig]) -> None:
        super().__init__(connection)
        # By endpoint, where an earlier reply had its records.
        self._found: dict[str, str] = {}

    def listing(self, download: Download, span: Span, parent: Mapping[str, Any] | None = None) -> Records:
        incremental = self.config.endpoint(download.id).incremental
        if span.since is None and incremental and incremental.start:
            span = replace(span, since=parse_mark(incremental.start, "incremental.start"))
        return super().listing(download, span, parent)

    def records(self, download: Download, reply: Reply) -> list[Any]:
        self._check_success(download, reply)
        return super().records(replace(download, records=self._path(download, reply)), reply)

    def replies(self, download: Download, call: Call) -> Pages:
        paging, seen, total = self.config.endpoint(download.id).paging, 0, 0
        with closing(super().replies(download, call)) as pages:
            for page in pages:
                if page.records:
                    path = self._path(download, page.reply)
                    _check_end(paging, page, path, is_first=not seen)
                    seen, total = seen + len(page.records), stated_total(page.reply, path)
                yield page
        if paging and paging.type == "page" and paging.start is None and seen < total:
            raise invalid_config(
                f"The pages held {seen:,} of {total:,} records, so they may be numbered from 0. "
                "Set paging.start to the number of the first, even if that is 1."
            )

    def narrows_by_time(self, download: Download) -> bool:
        # The tracking column may be a number, unless the settings speak of times.
        bounds = download.bounds
        return bounds is not None and bool({"format", "window"} & bounds.model_fields_set)

    def _path(self, download: Download, reply: Reply) -> str:
        if download.records != DETECT:
            return download.records
        if isinstance(reply.body, list):
            return ""
        path = records_path(reply.body)
        # A page that lacks the list, or has only a null, is no record of its own.
        if not path or reply.get(path) is None:
            return self._found.get(download.id, path)
        return self._found.setdefault(download.id, path)

    def _check_success(self, download: Download, reply: Reply) -> None:
        """A failure with a 200 has no records, or only some, and would pass for the end of the list."""
        body, error = reply.body, self.config.error
        if reply.status == 202:
            raise self.client.failure(Call(""), reply, said="the records are not ready. Run again later")
        if not isinstance(body, dict) or not (failure := failure_in(body, error)):
            return
        # The fields of a record say nothing of the request.
        is_record = "id" in body or (len(data_among(body)) > 3 and not self._path(download, reply))
        if error or (download.records and not (download.records == DETECT and is_record)):
            advice = "" if error else ". If that is no failure, set config.error to the path that shows one"
            said = f"the reply reports an error ({(self.client.explain(reply) or failure)[:200]}){advice}"
            raise self.client.failure(Call(""), reply, said=said)


def _check_end(paging: Paging | None, page: Page, path: str, *, is_first: bool) -> None:
    """A first page must never pass for the whole list."""
    reply, count = page.reply, len(page.records) if is_first else None
    if paging is None or (paging.type == "link" and not paging.read and "Link" not in reply.headers):
        if not reply.next_url and (sign := next(signs_of_more(reply, path, count), None)):
            advice = "Set config.paging, or `paging: {type: none}` if one page is all that you want."
            raise invalid_config(f'The reply has "{sign}", so there seem to be more pages. {advice}')
    elif paging.read and not reply.get(paging.read) and not paging.more:
        signs = signs_of_more(reply, path, count if dig(reply.body, paging.read) is ABSENT else None)
        if sign := next((one for one in signs if not paging.read.startswith(one)), None):
            raise invalid_config(f'paging.read: the reply has no "{paging.read}", but it has "{sign}".')
