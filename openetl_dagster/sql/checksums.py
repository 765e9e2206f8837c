"""Compares two tables in databases of one kind without moving their rows: each server sums hashes by key range."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from openetl_dagster.config.filters import Condition, Filter, Group
from openetl_dagster.core.target import Checksums
from openetl_dagster.runtime.threads import map_ahead
from openetl_dagster.sql.reader import SqlReader
from openetl_dagster.types.columns import family

_RANGES = 16384
# Past these, a filter would get too long, and all rows are read.
_MOST_RANGES, _MOST_KEYS, _MOST_LISTED_ROWS = 400, 10_000, 200_000


@dataclass(frozen=True)
class SummedRows:
    session: SqlReader
    # FROM and WHERE.
    origin: str
    # The compared columns, the first key first.
    fields: list[pa.Field]

    @property
    def key(self) -> str:
        return self.session.quote(self.fields[0].name)

    def hash(self, columns: int | None = None) -> str | None:
        return self.session.row_hash(self.fields[:columns])


def compare(source: SummedRows, target: SummedRows, *, is_keyed: bool) -> Checksums | None:
    def both(select: Callable[[SummedRows], str]) -> list[list[tuple[Any, ...]]]:
        return list(map_ahead(lambda side: side.session.summary(select(side)), (source, target), 2))

    kind = family(source.fields[0].type) if is_keyed else None
    if kind == "integer":
        return _by_ranges(both, source.fields[0].name)
    if kind in ("text", "uuid"):
        return _by_hashed_key(both, source.fields[0].name)
    ((ours,), (theirs,)) = both(lambda side: f"SELECT count(*), sum({side.hash()}) {side.origin}")
    return Checksums(ours[0], None) if ours == theirs else None


Both = Callable[[Callable[[SummedRows], str]], list[list[tuple[Any, ...]]]]


def _by_ranges(both: Both, name: str) -> Checksums | None:
    found = both(lambda side: f"SELECT min({side.key}), max({side.key}) {side.origin}")
    ends = [end for (pair,) in found for end in pair if end is not None] or [0]
    if not all(isinstance(end, int) for end in ends):
        return None
    step = (max(ends) - min(ends)) // _RANGES + 1
    equal, differing = _differing(both, lambda side: f"{side.key} - {side.key} % {step:d}")
    if None in differing:
        return None
    spans: list[list[int]] = []
    for start in sorted(map(int, differing)):
        # The remainder has the sign of the key.
        first, last = start - (step - 1) * (start <= 0), start + (step - 1) * (start >= 0)
        if spans and spans[-1][1] + 1 == first:
            spans[-1][1] = last
        else:
            spans.append([first, last])
    if len(spans) > _MOST_RANGES:
        return None
    tests = tuple(Condition(field=name, operator="BETWEEN", value=span) for span in spans)
    return Checksums(equal, Group(op="OR", filters=tests) if tests else None)


def _by_hashed_key(both: Both, name: str) -> Checksums | None:
    """Texts sort by collation, so here a range is one of hashes, and a second look names its keys."""

    def range_of(side: SummedRows) -> str:
        return f"{side.hash(1)} % {_RANGES}"

    equal, differing = _differing(both, range_of)
    if not differing:
        return Checksums(equal, None)
    if None in differing or sum(differing.values()) > _MOST_LISTED_ROWS:
        return None
    listed = ", ".join(f"{int(number):d}" for number in differing)
    ours, theirs = both(
        lambda side: (
            f"SELECT {side.session.cast_text(side.key)}, {side.hash()} {side.origin} AND {range_of(side)} IN ({listed})"
        )
    )
    keys = {key for key, _ in (Counter(ours) - Counter(theirs)) + (Counter(theirs) - Counter(ours))}
    if None in keys or not 0 < len(keys) <= _MOST_KEYS:
        return None
    suspects: Filter = Condition(field=name, operator="IN", value=sorted(keys))
    return Checksums(equal + sum(key not in keys for key, _ in theirs), suspects)


def _differing(both: Both, range_of: Callable[[SummedRows], str]) -> tuple[int, dict[Any, int]]:
    """The number of rows in equal ranges, and that in each of the others."""
    sums = both(lambda side: f"SELECT {range_of(side)}, count(*), sum({side.hash()}) {side.origin} GROUP BY 1")
    ours, theirs = map(set, sums)
    differing: Counter[Any] = Counter()
    for range_, rows, _ in ours ^ theirs:
        differing[range_] += rows
    return sum(rows for _, rows, _ in ours & theirs), differing
