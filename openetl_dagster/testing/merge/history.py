"""Random histories: the settings of a pipeline, changes to its source table, and runs. A seed decides them all."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from itertools import chain, count
from random import Random
from typing import Any

from openetl_dagster.testing.merge.kills import Kind
from openetl_dagster.testing.merge.model import HIDDEN, START, Row, Setup, SyncRun

# Each setup fixes the settings that it is meant to test. The seed varies the others.
SETUPS = {
    "replace": Setup("replace", partition_column="day"),
    "append": Setup("append", key="none", resumable=True),
    "append_cdc": Setup("append", cdc=True),
    "upsert": Setup("upsert", filtered=True, partition_column="day"),
    "upsert_cdc": Setup("upsert", cdc=True, include_deletes=True, partition_column="day"),
    "upsert_versions": Setup("upsert", key="versions", cdc=True, filtered=True),
    "upsert_fields": Setup("upsert", update_fields=("name", "seen")),
    "soft_delete": Setup("soft_delete", soft_delete_column=True),
    "history": Setup("history", resumable=True),
    "history_cdc": Setup("history", cdc=True, include_deletes=True, filtered=True),
}
# Some names differ only in what a loose comparison would miss.
_NAMES = ("ada", "Ada", "ada ", "it's", 'a,"b"', "名前", "", None, HIDDEN, HIDDEN)
_DAYS = 3
# Kills land anywhere in a run, near its end, on a COMMIT or a rename, or on one of its later requests.
_KILLS: list[tuple[Kind, float]] = [("call", 0), ("call", 0), ("call", 0.75), ("commit", 0.25), ("request", 0.55)]


@dataclass(frozen=True)
class Change:
    """A statement for the source. `{table}` stands for the table's name."""

    sql: str
    # Whether it stays uncommitted until `CommitLate`.
    late: bool = False


@dataclass(frozen=True)
class CommitLate:
    pass


@dataclass(frozen=True)
class WidenToText:
    column: str


@dataclass(frozen=True)
class DropAtTarget:
    column: str


@dataclass(frozen=True)
class Kill:
    run: SyncRun
    # How far the run has come through its points of that kind, from 0 to 1.
    at: float
    of: Kind
    # Seconds from that point to the kill, so that it can also land inside a driver's call.
    delay: float
    # Whether the target is read after the kill. Reading can repair it, which is otherwise left to the next run.
    reads_target: bool
    # Whether the run is started again and killed one point later, until the target has changed.
    repeats: bool


Step = Change | CommitLate | WidenToText | DropAtTarget | SyncRun | Kill


class History:
    """The source keeps the rule that a cursor needs: a changed row gets the present time in `seen`, or NULL."""

    def __init__(self, name: str, seed: int, *, kills: float, target: str = "", late_commits: bool = False) -> None:
        """`name` is one of SETUPS, and `kills` the share of runs to kill. Each `target` has its own histories."""
        self.name, self.seed = name, seed
        self._random, self._kills, self._late_commits = Random(f"{target}/{name}/{seed}"), kills, late_commits
        self.setup = self._varied(SETUPS[name])
        self._rows: dict[int, Row] = {}
        self._deleted: dict[int, Row] = {}
        self._ids, self._defaults = count(1), count(1)
        self._clock = START
        # Microseconds make a document store keep times as text.
        self._tick = timedelta(microseconds=self._random.choice([0, 1000, 1]))
        self._has_extra = self._is_wide = self._time_stands = False

    def steps(self, rounds: Iterable[int]) -> Iterator[Step]:
        """Each round, numbered from 0, is some changes and a run. A green sync follows the last."""
        for _ in range(20):
            yield from self._insert()
        for number in rounds:
            if number and self._chance(0.33):
                yield from self._change_schema()
            held, late = self._begin_late()
            yield from late
            if self._chance(0.85):
                # The first changes have exactly the last sync's watermark.
                self._time_stands = True
                yield from chain(self._insert(), self._update())
                self._time_stands = False
                for _ in range(self._random.randint(4, 12)):
                    yield from self._change_row()
            yield from self._run(is_first=not number)
            if held:
                self._rows[held["id"]] = held
                yield CommitLate()
        if self.setup.partition_column == "day":
            # One partition loses all its rows, so that its file must go.
            for row in [row for row in self._rows.values() if SyncRun(partition=1).covers(self.setup, row)]:
                yield self._updated(row, {"day": START})
        yield SyncRun()

    @property
    def _finds_new_keys(self) -> bool:
        """Whether a sync sees a key that appears with an old tracking value. A cursor alone cannot."""
        return not self.setup.cdc or (self.setup.include_deletes and self.setup.key == "primary")

    def _varied(self, setup: Setup) -> Setup:
        if setup.mode == "replace" or (setup.mode == "append" and setup.cdc):
            setup = replace(setup, key="none" if self._chance(0.3) else "primary")
        if setup.update_fields:
            setup = replace(setup, update_fields=setup.update_fields if self._chance(0.6) else ())
        if setup.update_fields is not None or setup.soft_delete_column:
            setup = replace(setup, cdc=self._chance(0.7))
        if setup.cdc and setup.merges:
            setup = replace(
                setup,
                include_deletes=self._chance(0.8 if setup.include_deletes else 0.5),
                soft_delete_column=setup.soft_delete_column or self._chance(0.3),
            )
        else:
            setup = replace(setup, soft_delete_column=False)
        if setup.key != "versions" and setup.update_fields is None:
            usual = [setup.partition_column] * 4
            setup = replace(setup, partition_column=self._random.choice([*usual, "day", "day", "seen"]))
        return replace(
            setup, filtered=setup.filtered or self._chance(0.3), resumable=setup.resumable or self._chance(0.3)
        )

    def _run(self, *, is_first: bool) -> Iterator[Step]:
        run = SyncRun(full_refresh=not is_first and self._chance(0.12))
        if self.setup.partition_column and not run.full_refresh and self._chance(0.15 if is_first else 0.4):
            last = _DAYS - 1 if self.setup.partition_column == "day" else (self._clock - START).days
            run = SyncRun(partition=self._random.randint(0, last))
        if self._chance(self._kills):
            kind, earliest = self._random.choice(_KILLS)
            at = self._random.uniform(earliest, 1)
            delay = self._random.choice([0, 10 ** self._random.uniform(-4.5, -2)])
            reads = self.setup.only_adds or self._chance(0.9)
            yield Kill(run, round(at, 3), kind, round(delay, 5), reads, reads and kind != "call" and self._chance(0.4))
            # Some kills are followed by changes, and others by the same run, which can then resume.
            if reads and not self.setup.only_adds and self._chance(0.7):
                return
        yield run

    def _change_row(self) -> Iterator[Change]:
        weights = {self._insert: 1, self._update: 5, self._hide_or_show: 4, self._delete: 4, self._put_back: 3}
        weights |= {self._change_key: 1, self._repeat: 1}
        (change,) = self._random.choices(list(weights), list(weights.values()))
        return change() if self._rows else self._insert()

    def _insert(self) -> Iterator[Change]:
        yield self._inserted({"id": next(self._ids), **self._values(), "seen": self._tracking_value()})

    def _update(self) -> Iterator[Change]:
        old, values = self._any(self._rows), self._values()
        changed = {name: values[name] for name in self._random.sample(sorted(values), self._random.randint(0, 3))}
        yield self._updated(old, changed)

    def _hide_or_show(self) -> Iterator[Change]:
        """Only a few rows take turns, so that they leave the target and return to it."""
        old = self._random.choice([self._rows[key] for key in sorted(self._rows)[:4]])
        hiding: list[Row] = [{"name": HIDDEN}] * self.setup.filtered + [{"gone": 1}] * self.setup.soft_delete_column
        is_shown = hiding and self.setup.wants(old)
        yield self._updated(old, self._random.choice(hiding) if is_shown else {"name": "back", "gone": 0})

    def _delete(self) -> Iterator[Change]:
        key = self._any(self._rows)["id"]
        self._deleted[key] = self._rows.pop(key)
        yield Change(f"DELETE FROM {{table}} WHERE id = {key}")

    def _put_back(self) -> Iterator[Change]:
        if self._deleted:
            row = self._deleted.pop(self._any(self._deleted)["id"])
            yield self._inserted(row if self._finds_new_keys else row | {"seen": self._tracking_value(again=True)})

    def _change_key(self) -> Iterator[Change]:
        if self.setup.key != "versions":
            old = self._any(self._rows)
            self._deleted[old["id"]] = self._rows.pop(old["id"])
            stamp = {"seen": old["seen"]} if self._finds_new_keys and self._chance(0.5) else {}
            yield self._updated(old, {"id": next(self._ids)} | stamp)

    def _repeat(self) -> Iterator[Change]:
        """Where there is no primary key: an older version that comes late, or an equal row."""
        row = self._rows[max(self._rows)]
        if self.setup.key == "versions":
            yield _insert_of(row | self._values() | {"seen": row["seen"] - timedelta(minutes=1)})
        elif self.setup.key == "none":
            if row["seen"] not in (None, self._clock):
                yield self._updated(row, {})
            yield _insert_of(self._rows[row["id"]])

    def _begin_late(self) -> tuple[Row | None, list[Change]]:
        """A transaction that stays open during the next run. No other change touches its row meanwhile."""
        if not (self._late_commits and self._rows and self._chance(0.3)):
            return None, []
        row = self._any(self._rows) if self._chance(0.5) else None
        change = self._updated(row, self._values()) if row else next(self._insert())
        return self._rows.pop(row["id"] if row else max(self._rows)), [replace(change, late=True)]

    def _change_schema(self) -> Iterator[Step]:
        setup, kind = self.setup, self._random.choice(["column", "column", "again", "widen", "target"])
        if kind == "widen":
            if not self._is_wide:
                self._is_wide = True
                yield WidenToText("size")
        elif kind == "target":
            # Only a merge of all columns can fill the column again.
            if setup.mode != "append" and setup.update_fields is None:
                yield DropAtTarget("size")
        # With no key, an incremental append tells rows apart by all their columns, so the columns must not change.
        elif not (setup.key == "none" and setup.cdc):
            self._deleted.clear()
            if had_extra := self._has_extra:
                yield Change("ALTER TABLE {table} DROP COLUMN extra")
            self._has_extra = kind == "again" or not had_extra
            default = self._random.choice([None, f"default {next(self._defaults)}", f"default {next(self._defaults)}"])
            for row in self._rows.values():
                row.pop("extra", None)
                row.update({"extra": default} if self._has_extra else {})
            if self._has_extra:
                yield Change(f"ALTER TABLE {{table}} ADD COLUMN extra TEXT DEFAULT {_literal(default)}")

    def _inserted(self, row: Row) -> Change:
        self._rows[row["id"]] = row
        return _insert_of(row)

    def _updated(self, old: Row, values: Row) -> Change:
        values = {"seen": self._tracking_value(again=True)} | values
        if self.setup.key == "versions":
            return self._inserted(old | values)
        self._rows[(old | values)["id"]] = old | values
        assignments = ", ".join(f"{name} = {_literal(value)}" for name, value in values.items())
        return Change(f"UPDATE {{table}} SET {assignments} WHERE id = {old['id']}")

    def _values(self) -> Row:
        choice = self._random.choice
        days = [None, *(START + timedelta(days=day, seconds=second) for day in range(_DAYS) for second in (0, 86399))]
        return {
            "day": choice(days),
            "name": choice(_NAMES),
            "size": choice([None, 0, 7, 2**40, *["large"] * 3 * self._is_wide]),
            "gone": choice([None, 0, 0, 0, 1]),
            **({"extra": choice([None, "x", "y"])} if self._has_extra else {}),
        }

    def _tracking_value(self, *, again: bool = False) -> datetime | None:
        """Time may stand still, which gives ties. `again` is for a row that had a tracking value before."""
        # Where the tracking value tells the versions of a row apart, each version needs its own.
        must_differ = self.setup.key == "versions" or (again and self.setup.mode == "append")
        if hours := self._random.choice([1, 3] if must_differ else [0] if self._time_stands else [0, 1, 3]):
            self._clock += timedelta(hours=hours) + self._tick
        return None if not must_differ and self._chance(0.1) else self._clock

    def _any(self, rows: dict[int, Row]) -> Row:
        return self._random.choice(list(rows.values()))

    def _chance(self, probability: float) -> bool:
        return self._random.random() < probability


def _insert_of(row: Row) -> Change:
    return Change(f"INSERT INTO {{table}} ({', '.join(row)}) VALUES ({', '.join(map(_literal, row.values()))})")


def _literal(value: Any) -> str:
    if value is None:
        return "NULL"
    return str(value) if isinstance(value, int) else "'" + str(value).replace("'", "''") + "'"
