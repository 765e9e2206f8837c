"""Recognises, by their names, the fields that an export wraps around its rows, such as `data` and `next_page`."""

import re
from collections.abc import Iterable, Sequence

_LISTS = ("data", "entries", "items", "list", "records", "results", "rows", "value")
_ABOUT_THE_EXPORT = re.compile(
    "(?:total|page|next|prev|previous|has|odata).*|(?:row|record|item|result)?count|(?:generated|exported)(?:at|on)?"
    "|meta|metadata|links|pagination|paging|perpage|offset|limit|cursor|status|success|ok|(?:api|schema)?version|schema"
)


def is_envelope(name: str) -> bool:
    return name.lower() in _LISTS


def data_among(names: Iterable[str]) -> list[str]:
    return [name for name in names if not _ABOUT_THE_EXPORT.fullmatch(re.sub(r"[\W_]", "", name.lower()))]


def left_out(path: str, names: Sequence[str]) -> str | None:
    listed = ", ".join(f'"{name}"' for name in names[:5])
    return f'the rows are taken from "{path}", which leaves out {listed}. Set records to choose.' if names else None
