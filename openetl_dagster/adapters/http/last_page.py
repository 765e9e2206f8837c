"""Looks for signs of further pages in a reply, under the names that APIs commonly use."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Any

from openetl_dagster.adapters.api.network.messages import ABSENT, Reply, dig
from openetl_dagster.adapters.api.reading.paging import Page, flag, is_cursor, whole_number
from openetl_dagster.adapters.api.service import Paging
from openetl_dagster.types.errors import invalid_config

# All patterns match names that are in lower case and have only letters and digits.
_ABOUT_PAGES = re.compile(r".*(meta|metadata|links?|pages?|paging|pagination|info|cursors?)|response|result")
_HAS_MORE = re.compile(
    r"has(more|next)(pages?|results?|items|records|data)?|more(records|results|items|data)?(available)?"
    r"|(is)?truncated|exceededtransferlimit"
)
_IS_LAST = re.compile(r"(is)?(last(page)?|done|finished)|endofstream")
_NEXT_WORDS = (
    "page|records?|results?|items?|rows?|cursor|mark|marker|token|continuation|key|id|link|url|uri|href|offset|index"
    "|position|start|after|batch|chunk|set|range|number|params"
)
_NEXT = re.compile(rf"(odata)?next({_NEXT_WORDS})*")
# On a later page, these may only echo the cursor of the request.
_CURSOR_WORDS = (
    r"cursor(mark|token|id|after|key|value)?|marker|scrollid|bookmark|locator|continuation.*|continue(token)?|searchafter"
    r"|(page|paging|pagination|skip|resumption|resume|scroll)(token|key)|lastevaluatedkey"
)
_CURSOR = re.compile(rf"(end|after|page)?({_CURSOR_WORDS})|after|offset|startingafter")
_NOT_FORWARD = re.compile(r"prev|before|first|current|self|sync|delta|delete|ratelimit|retry|middleware")
_TOTAL = re.compile(
    r"total(count|results|items|records|elements|entries|size|rows|hits|itemcount|recordcount)?|(odata)?count|nbhits"
    r"|numfound"
)
_PAGE_COUNT = re.compile(r"(total|nb|num|numberof)?pages|(total)?pagecount|lastpage")
_PAGE_SIZE = re.compile(r"(items|results)?perpage|pagesize|maxresults|limit")
# A header's name may start with anything, such as its vendor's.
_IN_HEADER = re.compile(
    rf"(next({_NEXT_WORDS})*|{_CURSOR_WORDS}|hasmore|total(count|results|items|records|pages)|pagecount)$"
)
# With another prefix, these words may mean anything, such as a total of milliseconds.
_PLAIN_HEADER = re.compile(r"x?(?:wp|pagination|paging|page)?(total|after)")
_SIMILAR, _MAX_DEPTH = 0.8, 5


@dataclass(frozen=True)
class _Hint:
    """A header, or a value next to the records, that may say something about paging."""

    name: str
    plain: str
    value: Any
    is_header: bool = False

    def __str__(self) -> str:
        return f'the header "{self.name}"' if self.is_header else f'"{self.name}"'


def stated_total(reply: Reply, records_path: str) -> int | None:
    totals = [whole_number(hint.value) for hint in _hints(reply, records_path) if _TOTAL.fullmatch(hint.plain)]
    return max(filter(None, totals), default=None)


def check_last_page(paging: Paging | None, page: Page, records_path: str, *, is_first: bool) -> None:
    """Raises if the page at which paging ends shows that the list goes on."""
    hints = list(_hints(page.reply, records_path))
    sign = next(filter(_more, hints), None)
    # Only a flag about paging overrules a cursor. "truncated" may be about something else.
    says_no_more = any(_more(hint) is False and "truncated" not in hint.plain for hint in hints)
    is_declared_last = paging is not None and (paging.is_numbered or flag(page.reply.get(paging.more)) is False)
    if sign is None and not says_no_more and not is_declared_last:
        sign = _sign_of_more(paging, page, records_path, hints, is_first=is_first)
    if sign is None:
        return
    advice = "Set paging.header to that name." if sign.is_header and _holds_cursor(sign) else ""
    if paging is None:
        advice = f"{advice or 'Set config.paging.'} If one page is all that you want, set `paging: {{type: none}}`."
        raise invalid_config(f"The reply has {sign}, so there seem to be more pages. {advice}")
    if setting := "read" if paging.read else "header" if paging.header else None:
        message = f'paging.{setting}: the reply has no "{paging.read or paging.header}", but it has {sign}.'
        raise invalid_config(f"{message} {advice}".strip())
    raise invalid_config(f"The last reply has {sign}, so there seem to be more pages. {advice or 'Check paging.'}")


def cursor_advice(reply: Reply, records_path: str) -> str:
    """Suggests cursor paging, for an API that ignores page numbers."""
    if hint := next(filter(_holds_cursor, _hints(reply, records_path)), None):
        return f" The reply has {hint}, so try `type: cursor` with paging.{'header' if hint.is_header else 'read'}."
    return ""


def _sign_of_more(
    paging: Paging | None, page: Page, records_path: str, hints: list[_Hint], *, is_first: bool
) -> _Hint | None:
    count, read = len(page.records), paging.read if paging else None
    if paging and paging.last and paging.type == "cursor":
        return None
    own = paging and (paging.read or paging.header)
    # An empty cursor means the end. On the first page, though, the path may point at an echo of the request's cursor.
    has_place = bool(own) and (dig(page.reply.body, read) is not ABSENT if read else own in page.reply.headers)
    if has_place and not is_first:
        return None
    others = [hint for hint in hints if hint.is_header or not f"{read}.".startswith(f"{hint.name}.")]
    # A feed of changes gives a cursor for later even when it has no records.
    if count and (sign := next((f for f in others if _NEXT.fullmatch(f.plain) and _holds_cursor(f)), None)):
        return sign
    if has_place or not is_first:
        return None
    if read and count and (sign := _similar(page.reply.body, read, records_path)):
        return sign
    # A bare "count" is often the number of records in this reply.
    is_counted = any(_TOTAL.fullmatch(f.plain) and f.plain != "count" and whole_number(f.value) == count for f in hints)
    has_ended = is_counted or any(_NEXT.fullmatch(f.plain) or _PAGE_COUNT.fullmatch(f.plain) for f in hints)
    signs = (
        *(hint for hint in others if count and not is_counted and _holds_cursor(hint)),
        *(hint for hint in hints if _PAGE_COUNT.fullmatch(hint.plain) and (whole_number(hint.value) or 0) > 1),
        *(f for f in hints if _TOTAL.fullmatch(f.plain) and (whole_number(f.value) or 0) > count and not own),
        *(f for f in hints if _PAGE_SIZE.fullmatch(f.plain) and f.value == count > 1 and not (paging or has_ended)),
    )
    return next(iter(signs), None)


def _more(hint: _Hint) -> bool | None:
    if _HAS_MORE.fullmatch(hint.plain):
        return flag(hint.value)
    return not hint.value if _IS_LAST.fullmatch(hint.plain) and isinstance(hint.value, bool) else None


def _holds_cursor(hint: _Hint) -> bool:
    values = hint.value.values() if isinstance(hint.value, dict) else [hint.value]
    if not any(is_cursor(value) and str(value).strip("0") not in ("", "-1", "[]", "{}") for value in values):
        return False
    # A number under a cursor's name is the position of this page, and not of the next.
    return bool(_NEXT.fullmatch(hint.plain) or (_CURSOR.fullmatch(hint.plain) and isinstance(hint.value, str | dict)))


def _similar(body: Any, read: str, records_path: str) -> _Hint | None:
    wanted = _plain(read.rpartition(".")[2])
    for hint in _members(body, records_path, everywhere=True):
        ratio = SequenceMatcher(None, wanted, hint.plain).ratio()
        if ratio >= _SIMILAR and hint.value and type(hint.value) in (str, int) and hint.value != "0":
            return hint
    return None


def _hints(reply: Reply, records_path: str) -> Iterator[_Hint]:
    if reply.next_url:
        yield _Hint("Link: rel=next", "next", reply.next_url)
    for name, value in reply.headers.items():
        if name.lower() == "content-range" and not value.startswith("bytes"):
            yield _Hint(name, "total", value.rpartition("/")[2], is_header=True)
        elif (found := _IN_HEADER.search(_plain(name))) and not _NOT_FORWARD.search(_plain(name)):
            yield _Hint(name, found[0], value, is_header=True)
        elif found := _PLAIN_HEADER.fullmatch(_plain(name)):
            yield _Hint(name, found[1], value, is_header=True)
    if records_path:
        yield from _members(reply.body, records_path)


def _members(body: Any, records_path: str, prefix: str = "", *, everywhere: bool = False) -> Iterator[_Hint]:
    if not isinstance(body, dict) or prefix.count(".") > _MAX_DEPTH:
        return
    for name, value in body.items():
        path, plain = prefix + name, _plain(name)
        # A pair of `before` and `after` marks this page's own ends, and comes with the last page too.
        if path == records_path or _NOT_FORWARD.search(plain) or (name == "after" and "before" in body):
            continue
        if isinstance(value, list) and plain in ("link", "links"):
            if any(isinstance(one, dict) and "next" in (one.get("rel"), one.get("relation")) for one in value):
                yield _Hint(path, "next", "next")
        elif isinstance(value, dict) and (everywhere or records_path.startswith(f"{path}.") or _holds_paging(plain)):
            yield from _members(value, records_path, f"{path}.", everywhere=everywhere)
        else:
            yield _Hint(path, plain, value)


def _holds_paging(plain: str) -> bool:
    return bool(_ABOUT_PAGES.fullmatch(plain)) and not _NEXT.fullmatch(plain)


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())
