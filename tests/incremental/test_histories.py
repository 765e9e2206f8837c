"""Seeded random histories of writes, late commits, syncs, backfills and failures always end with equal tables."""

import datetime as dt
import random
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from openetl_dagster.adapters.databases import bookkeeping
from openetl_dagster.core import incremental
from openetl_dagster.core.feed import Feed
from openetl_dagster.core.windows import Window
from tests.support.workspace import postgres

START = dt.datetime(2026, 1, 1, tzinfo=dt.UTC)
# While staging, between a load's data and its state, and between two files of one commit.
FAILURE_POINTS = [(Feed, "_count"), (bookkeeping.Books, "save_states"), (Path, "replace")]


class InjectedError(BaseException):
    pass


class History:
    def __init__(self, seed, workspace, source, only_inserts):
        self.random, self.workspace, self.source = random.Random(seed), workspace, source
        self.only_inserts, self.now, self.rows, self.late = only_inserts, START, 0, []

    def write(self, connection=None):
        # Time may stand still, which gives ties.
        self.now += dt.timedelta(hours=self.random.choice([0, 1, 9]))
        stamp = None if self.random.random() < 0.1 else self.now
        action = "insert" if self.only_inserts else self.random.choice(["insert", "insert", "update", "delete"])
        self.rows += action == "insert"
        # A row that a late transaction holds is left alone.
        one = f"id = (SELECT id FROM t WHERE id >= {self.random.randint(0, self.rows)} LIMIT 1 FOR UPDATE SKIP LOCKED)"
        statement = {
            "insert": f"INSERT INTO t VALUES ({self.rows // 2 if self.only_inserts else self.rows}, %(at)s, %(v)s)",
            "update": f"UPDATE t SET at = %(at)s, v = %(v)s WHERE {one}",
            "delete": f"DELETE FROM t WHERE {one}",
        }[action]
        (connection.execute if connection else self.source.sql)(
            statement, {"at": stamp, "v": self.random.randint(0, 3)}
        )

    def begin_late(self):
        self.late.append(self.source.connect(autocommit=False))
        self.write(self.late[-1])

    def commit_late(self):
        if self.late:
            with self.late.pop(self.random.randrange(len(self.late))):
                pass

    def run(self):
        start = START + dt.timedelta(days=self.random.randint(0, (self.now - START).days))
        window = Window(None if start == START else start, start + dt.timedelta(days=1))
        with ExitStack() as stack, suppress(InjectedError):
            if self.random.random() < 0.4:
                self._sabotage(stack.enter_context(pytest.MonkeyPatch.context()))
            self.workspace.sync(window=window if self.random.random() < 0.3 else None)

    def _sabotage(self, patch):
        (owner, name), calls = self.random.choice(FAILURE_POINTS), iter(range(self.random.randint(0, 2), -99, -1))
        original = getattr(owner, name)

        def fails_once(*arguments):
            if next(calls) == 0:
                raise InjectedError
            return original(*arguments)

        patch.setattr(owner, name, fails_once)


@pytest.mark.parametrize("seed", range(3))
def test_the_target_ends_equal_to_the_source(workspace, source, store, monkeypatch, seed):
    monkeypatch.setattr(incremental, "_WAIT_FOR_WRITERS_SECONDS", 0)
    keyless = seed == 3
    source.sql(f"CREATE TABLE t (id int {'' if keyless else 'PRIMARY KEY'}, at timestamptz, v int)")
    workspace.pipeline(
        {**postgres("source", table="t"), "filters": [{"field": "v", "operator": "!=", "value": 0}]},
        store.target,
        cdc={"tracking_column": "at", "lookback": 0, "include_deletes": not keyless},
        partitions={"every": "daily", "start": "2026-01-01"},
    )
    history = History(seed, workspace, source, only_inserts=keyless)
    for _ in range(3):
        actions = [history.write, history.begin_late, history.commit_late, history.run]
        for action in history.random.choices(actions, [5, 1, 1, 2], k=30):
            action()
        while history.late:
            history.commit_late()
        workspace.sync()
        expected = source.sql("SELECT id, at, v FROM t WHERE v <> 0")
        assert sorted(store.rows(), key=order) == sorted(expected, key=order) != []


def order(row):
    return row[0], row[1] or START - dt.timedelta(1), row[2]
