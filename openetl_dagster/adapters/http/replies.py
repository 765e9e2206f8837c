"""What the reply of an unknown API tells by its usual names: where the records are, a failure, and more pages."""

import re
from collections.abc import Iterator
from typing import Any

from openetl_dagster.adapters.api.messages import ABSENT, Reply, dig
from openetl_dagster.adapters.files.readers.envelopes import data_among, is_envelope
from openetl_dagster.core.errors import invalid_config
from openetl_dagster.core.records import dumps

_USUAL_ERRORS = ("error", "errors")
_ABOUT_PAGES = ("meta", "metadata", "links", "page", "paging", "pagination", "pageinfo", "responsemetadata", "info")
_NEXT = re.compile(
    r"(odata)?next(page|records|cursor|link|url|offset|marker)?(token|cursor|url|uri|link)?"
    r"|has(more|next)(pages?|results)?|more(records|results)?"
)
# On a later page, these may only repeat what was asked for.
_CURSOR = re.compile(r"cursor|after|offset|marker|scrollid|continuation(token)?")
_TOTAL = re.compile(r"total(count|results|items|records|elements|entries|size)?|(odata)?count|nbhits")
_PAGE_COUNT = re.compile(r"(total|nb|num)?pages|pagecount|lastpage")


def failure_in(item: Any, path: str | None) -> str | None:
    """`path` is where the user says that a failure shows."""
    if not isinstance(item, dict):
        return None
    for one in [path] if path else _USUAL_ERRORS:
        if (value := dig(item, one)) and value is not ABSENT:
            return value if isinstance(value, str) else dumps(value)
    status = item.get("status")
    failed = False in (item.get("ok"), item.get("success")) or (type(status) is int and 400 <= status < 600)
    return str(item.get("message") or "it failed") if failed and not path else None


def records_path(body: Any) -> str:
    if not isinstance(body, dict):
        return ""
    data = data_among(body)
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


def signs_of_more(reply: Reply, path: str, first_count: int | None) -> Iterator[str]:
    """The names that speak of a further page. `first_count` is the number of records, if this is the first."""
    for name, plain, value in _facts(reply, path):
        if (value and value != "false" and _NEXT.fullmatch(plain)) or (
            first_count is not None
            and (
                (_CURSOR.fullmatch(plain) and isinstance(value, str) and value.strip("0"))
                or (_TOTAL.fullmatch(plain) and _number(value) > first_count)
                or (_PAGE_COUNT.fullmatch(plain) and _number(value) > 1)
            )
        ):
            yield name


def stated_total(reply: Reply, path: str) -> int:
    return max((_number(value) for _, plain, value in _facts(reply, path) if _TOTAL.fullmatch(plain)), default=0)


def _deeper(body: dict[str, Any], name: str) -> str:
    inner = records_path(body[name])
    return f"{name}.{inner}" if inner else name


def _facts(reply: Reply, path: str) -> Iterator[tuple[str, str, Any]]:
    """What stands beside the records: each name, the same in bare letters, and its value."""
    for name, value in reply.headers.items():
        if name.lower().startswith("x-"):
            yield name, re.sub(r"^x(wp|pagination)?", "", _plain(name)), value
    if path:
        yield from _members(reply.body, path, "")


def _members(body: Any, path: str, prefix: str) -> Iterator[tuple[str, str, Any]]:
    for name, value in body.items() if isinstance(body, dict) else ():
        if prefix + name == path:
            continue
        if isinstance(value, dict) and (_plain(name) in _ABOUT_PAGES or path.startswith(f"{prefix}{name}.")):
            yield from _members(value, path, f"{prefix}{name}.")
        else:
            yield prefix + name, _plain(name), value


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _number(value: Any) -> int:
    return int(value) if isinstance(value, int | str) and str(value).isdecimal() else 0
