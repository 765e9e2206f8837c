"""What a target must hold after a run, by the rules in docs/write-modes.md and docs/incremental.md.

It shares no code with the engine. It has no watermark either: an incremental sync must give the same rows as a merge
of the whole source.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, Literal

Row = dict[str, Any]
VALID_FROM, VALID_TO, DELETED_AT = "_openetl_valid_from", "_openetl_valid_to", "_openetl_deleted_at"
# The start of the first daily partition.
START = datetime(2020, 1, 1)
# The name that the pipeline's filter leaves out.
HIDDEN = "hidden"


@dataclass(frozen=True)
class Setup:
    """The settings of a pipeline. Its rows have the key `id`, and the tracking column `seen`."""

    mode: Literal["replace", "append", "upsert", "soft_delete", "history"]
    # With "versions", the source has no primary key, and gets a further row for each change of an id.
    key: Literal["primary", "none", "versions"] = "primary"
    cdc: bool = False
    include_deletes: bool = False
    # The column `gone`.
    soft_delete_column: bool = False
    filtered: bool = False
    partition_column: str | None = None
    # What a known key updates. None is all columns, and an empty tuple is `on_conflict: ignore`.
    update_fields: tuple[str, ...] | None = None
    resumable: bool = False

    @property
    def merges(self) -> bool:
        return self.mode not in ("replace", "append")

    @property
    def keeps_old_rows(self) -> bool:
        return self.mode in ("soft_delete", "history")

    @property
    def only_adds(self) -> bool:
        return self.mode == "append" and not self.cdc

    def wants(self, row: Row) -> bool:
        # As in SQL, NULL passes no comparison.
        filtered_out = self.filtered and row["name"] in (HIDDEN, None)
        return not filtered_out and not (self.soft_delete_column and row["gone"])


@dataclass(frozen=True)
class SyncRun:
    """A sync, unless it is a full refresh or a backfill."""

    full_refresh: bool = False
    # The one partition of a backfill, in days from START.
    partition: int | None = None

    def covers(self, setup: Setup, row: Row) -> bool:
        if self.partition is None:
            return True
        # The first partition also holds all earlier rows, and those with no time.
        time = row.get(setup.partition_column or "") or START
        return max((time - START) // timedelta(days=1), 0) == self.partition


def after_run(setup: Setup, run: SyncRun, source: list[Row], target: list[Row], now: datetime) -> list[Row]:
    """The target's rows after a green run at the time `now`."""
    if setup.key == "versions":
        source = list({row["id"]: row for row in sorted(source, key=lambda row: row["seen"])}.values())
    wanted = [row for row in source if setup.wants(row)]
    read = [row for row in wanted if run.covers(setup, row)]
    if _replaces_all(setup, run):
        return wanted
    if setup.merges:
        return _merged(setup, run, source, target, now)
    if setup.cdc:
        return target + _not_yet_appended(setup, read, target)
    if run.partition is None:
        return target + read
    if setup.key == "none":
        return [row for row in target if not run.covers(setup, row)] + read
    # With a key, a row that has moved into or out of the partition is at its new place, and only there.
    ids = {row["id"] for row in read + target if run.covers(setup, row)}
    return [row for row in target if row["id"] not in ids] + [row for row in wanted if row["id"] in ids]


def may_be_half_done(setup: Setup, run: SyncRun, before: list[Row], after: list[Row], found: list[Row]) -> bool:
    """Whether a killed run may leave `found` in a target that has no atomic commit."""
    if _replaces_all(setup, run):
        return False
    old, new, have = counted(before), counted(after), counted(found)
    if have - (old | new):
        return False
    ids = Counter(row["id"] for row in found)
    if setup.merges and setup.mode != "history" and any(count > 1 for count in ids.values()):
        return False
    if run.partition is not None and not setup.merges and not setup.cdc:
        # The rows of a partition are deleted and then written.
        return not (counted(row for row in before if not run.covers(setup, row)) & new) - have
    return not (old & new) - have and {row["id"] for row in before} & {row["id"] for row in after} <= ids.keys()


def counted(rows: Iterable[Row]) -> Counter[frozenset[tuple[str, Any]]]:
    """Rows in a form that compares in any order. A missing column equals NULL."""
    return Counter(frozenset((name, value) for name, value in row.items() if value is not None) for row in rows)


def _replaces_all(setup: Setup, run: SyncRun) -> bool:
    return not setup.keeps_old_rows if run.full_refresh else setup.mode == "replace" and run.partition is None


def _not_yet_appended(setup: Setup, read: list[Row], target: list[Row]) -> list[Row]:
    """Rows are told apart by key and tracking value, or else by all their columns. Equal rows are counted."""

    def identity(row: Row) -> tuple[Any, ...]:
        return tuple(row.get(name) for name in (("id", "seen") if setup.key == "primary" else read[0]))

    present, new = Counter(map(identity, target if read else ())), []
    for row in read:
        present[identity(row)] -= 1
        if present[identity(row)] < 0:
            new.append(row)
    return new


def _merged(setup: Setup, run: SyncRun, source: list[Row], target: list[Row], now: datetime) -> list[Row]:
    rows = [dict(row) for row in target]
    end = VALID_TO if setup.mode == "history" else DELETED_AT
    live: dict[int, Row] = {}
    for row in sorted((row for row in rows if not row.get(end)), key=lambda row: row.get(VALID_FROM) or START):
        if earlier := live.get(row["id"]):
            # A kill may leave two versions open where there is no atomic commit. The next run ends the earlier.
            earlier[VALID_TO] = row[VALID_FROM]
        live[row["id"]] = row

    at_source = {row["id"]: row for row in source}
    compares_keys = setup.include_deletes if setup.cdc else setup.keeps_old_rows or run.partition is not None
    for key in {row["id"] for row in [*source, *live.values()] if run.covers(setup, row)}:
        old, new = live.get(key), at_source.get(key)
        if new and setup.wants(new):
            _write(setup, rows, old, new, now)
        elif old and (new or compares_keys or run.full_refresh):
            old[end] = now
    return rows if setup.keeps_old_rows else [row for row in rows if not row.get(end)]


def _write(setup: Setup, rows: list[Row], old: Row | None, new: Row, now: datetime) -> None:
    """`old` is the live row with the same key. A column that the source has dropped keeps its values."""
    names = new if setup.update_fields is None else setup.update_fields
    if setup.mode == "history":
        if old and all(old.get(name) == new[name] for name in names):
            return
        if old:
            old[VALID_TO] = now
        rows.append(new | {VALID_FROM: now})
    elif old:
        old.update({name: new[name] for name in names})
    elif deleted := next((row for row in rows if row["id"] == new["id"]), None):
        deleted.update(new | {DELETED_AT: None})
    else:
        rows.append(dict(new))
