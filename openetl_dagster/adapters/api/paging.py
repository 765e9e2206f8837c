"""Reads a list to its end, or fails: no kind of paging stops early in silence."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from openetl_dagster.adapters.api.client import Client
from openetl_dagster.adapters.api.messages import ABSENT, Call, Reply, dig
from openetl_dagster.adapters.api.service import Paging
from openetl_dagster.adapters.api.transport import resolve
from openetl_dagster.core.errors import AdapterError, ErrorCode

Record = dict[str, Any]
_DEFAULT_SIZE = 100


@dataclass(frozen=True)
class Page:
    records: list[Any]
    reply: Reply


Pages = Generator[Page, None, None]


def records_at(reply: Reply, path: str, *, may_lack: bool = False) -> list[Any]:
    if reply.status != 204 and not reply.content.strip() and not may_lack:
        raise _failed(f"A reply with HTTP {reply.status} is empty, and does not say that there are no records.")
    found = dig(reply.body, path)
    if found is ABSENT and not may_lack:
        keys = ", ".join(list(reply.body)[:10]) if isinstance(reply.body, dict) else ""
        raise _failed(f'A reply has no "{path}" to take the records from. Its keys: {keys or "none"}.')
    if found is ABSENT or found is None:
        return []
    if not isinstance(found, list | dict):
        raise _failed(f'"{path or "The body"}" of a reply holds neither a list nor a record.')
    return found if isinstance(found, list) else [found]


def page_size(client: Client[Any], paging: Paging) -> int:
    connector = client.connection.connector
    asked = connector.pagination.items_per_page if connector else None
    return min(asked, paging.max_size or asked) if asked else paging.max_size or _DEFAULT_SIZE


def paginate(client: Client[Any], call: Call, paging: Paging | None, records: Callable[[Reply], list[Any]]) -> Pages:
    paging = paging or Paging(type="none")
    if paging.size and paging.size not in call.params:
        call = call.with_params({paging.size: page_size(client, paging)}, in_body=paging.in_body)

    def get(call: Call) -> Page:
        reply = client.send(call)
        return Page([] if reply.status >= 300 else records(reply), reply)

    is_numbered = paging.type in ("page", "offset")
    seen, total = 0, None
    with closing(_numbered(client, call, paging, get) if is_numbered else _chained(call, paging, get)) as pages:
        for page in pages:
            yield page
            seen += len(page.records)
            if page.reply.status >= 300:
                continue
            if (now := _setting(page, paging.total, "total")) is not None:
                if is_numbered and total is not None and int(now) < total:
                    message = "Records were removed while the pages were read, so that others may have been skipped."
                    raise AdapterError(message, ErrorCode.DOWNLOAD_FAILED, retryable=True)
                # Rows that were added behind a cursor are not to be expected.
                total = int(now) if is_numbered or total is None else min(int(now), total)
            more = _setting(page, paging.more, "more")
            # A total can be capped or shrink, so that it never outweighs a cursor or a flag.
            is_complete = total is not None and seen >= total and (is_numbered or not page.records)
            if more in (False, "false") or (is_complete and more is not True):
                return
    if total is not None and seen < total:
        raise _failed(f"The pages ended after {seen:,} of {total:,} records. The API may cap its results.")


def _setting(page: Page, path: str | None, name: str) -> Any:
    if path is None or page.reply.body is None:
        return None
    value = dig(page.reply.body, path)
    if page.records and name == "total" and not str(value).isdecimal():
        raise _failed(f'paging.total: a reply has no number at "{path}".')
    return None if value is ABSENT else value


def _chained(call: Call, paging: Paging, get: Callable[[Call], Page]) -> Pages:
    visited, first = set[int](), call
    while True:
        page = get(call)
        yield page
        if paging.type == "none":
            return
        if paging.last:
            token = dig(page.records[-1], paging.last) if page.records else None
            if token is ABSENT:
                raise _failed(f'paging.last: a record has no "{paging.last}".')
        else:
            token = page.reply.get(paging.read) if paging.read else page.reply.next_url
        if token is None or token is False or token == "":
            if page.reply.get(paging.more) is True:
                raise _failed("A reply says that there are more records, and gives no cursor for them.")
            return
        if hash(str(token)) in visited:
            # Some APIs mark the end by giving the same cursor with no records.
            if not page.records and page.reply.get(paging.more) is not True:
                return
            raise _failed("The API gave the same cursor or next link twice, so paging would never end. Check paging.")
        visited.add(hash(str(token)))
        if paging.type == "link":
            call = replace(first, path=resolve(page.reply.url, str(token)), params={})
        else:
            call = first.with_params({str(paging.send): token}, in_body=paging.in_body)


def _numbered(client: Client[Any], call: Call, paging: Paging, get: Callable[[Call], Page]) -> Pages:
    """The end is an empty page. A short one is not, since an API may cut the size that was asked for."""
    name, by_page = paging.send or paging.type, paging.type == "page"
    position = int(by_page) if paging.start is None else paging.start

    def at(number: int) -> Page:
        asked = call.with_params({name: number}, in_body=paging.in_body)
        return get(asked if number == first else replace(asked, accept=(*asked.accept, 404)))

    first, previous, step = position, None, 0
    while True:
        # The first page tells how far apart the offsets are, and a short one makes that unsure again.
        ahead = client.each(at, count(position, step), in_order=True) if step else (at(n) for n in [position])
        with closing(ahead):
            for page in ahead:
                if page.records and page.records == previous:
                    raise _failed(
                        f'Two pages in a row are the same. Check that the API takes "{name}" as paging.send. '
                        "If it repeats its last page, set paging.more or paging.total."
                    )
                if page.reply.status == 404 and at(position + max(step, 1)).records:
                    raise client.failure(call, page.reply)
                yield page
                if not page.records and page.reply.get(paging.more) is not True:
                    return
                previous, size = page.records, 1 if by_page else len(page.records)
                if not size:
                    raise _failed("A reply says that there are more records, and holds none to move the offset by.")
                position += size
                if size != step:
                    step = 0 if step else size
                    break


def _failed(message: str) -> AdapterError:
    return AdapterError(message, ErrorCode.DOWNLOAD_FAILED)
