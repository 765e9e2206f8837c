"""Compares two sets of rows by key, for users' tests."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from openetl_dagster.runtime.user_code.functions import to_rows
from openetl_dagster.types.frames import from_frame, is_frame

Row = Mapping[str, Any]


@dataclass(frozen=True)
class Diff:
    """False when the two sets are equal."""

    added: list[Row]
    removed: list[Row]
    # By key, then by column: the value before and after.
    changed: dict[Any, dict[str, tuple[Any, Any]]]

    def __bool__(self) -> bool:
        return bool(self.added or self.removed or self.changed)


def diff_rows(before: Iterable[Row] | Any, after: Iterable[Row] | Any, key: str | Sequence[str]) -> Diff:
    """Each side is an iterable of dicts, or a frame. A missing column counts as None, and NaN equals NaN."""
    old, new = _by_key(before, key), _by_key(after, key)
    changed = {}
    for value in (value for value in old if value in new):
        pairs = {name: (old[value].get(name), new[value].get(name)) for name in {**old[value], **new[value]}}
        if differing := {name: (a, b) for name, (a, b) in pairs.items() if a != b and (a == a or b == b)}:
            changed[value] = differing
    return Diff(
        [new[value] for value in new if value not in old], [old[value] for value in old if value not in new], changed
    )


def _by_key(rows: Any, key: str | Sequence[str]) -> dict[Any, Row]:
    result: dict[Any, Row] = {}
    for row in to_rows(from_frame(rows)) if is_frame(rows) else rows:
        value = row[key] if isinstance(key, str) else tuple(row[name] for name in key)
        if value in result:
            raise ValueError(f"the key {value!r} is there twice")
        result[value] = row
    return result
