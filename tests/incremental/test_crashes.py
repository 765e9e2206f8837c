"""A real `openetl run` is killed or interrupted, and a rerun leaves the target right."""

import random
import signal
import subprocess
import time
from contextlib import contextmanager

import dagster as dg
import pytest

from tests.support.servers import wait_until
from tests.support.workspace import OPENETL, postgres

ROWS = 60000
KILLS = 3
BUSY = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'openetl'"


@contextmanager
def start(workspace, source):
    """Gives the process once it has reached the source, since a kill during start-up proves nothing."""
    with subprocess.Popen([OPENETL, "run"], cwd=workspace.folder, stderr=subprocess.PIPE) as process:
        try:
            with source.connect() as watcher:
                while not watcher.execute(BUSY).fetchall():
                    assert process.poll() is None, process.communicate()
                    time.sleep(0.005)
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("mode", ["replace", "append", "upsert"])
def test_a_kill_at_any_moment_loses_and_doubles_nothing(workspace, source, target, store, mode, request):
    dice = random.Random(request.node.name)
    source.sql("CREATE TABLE t (id int PRIMARY KEY, stamp bigserial, v text, day date)")
    workspace.pipeline(
        postgres("source", table="t"),
        {**store.target, "mode": mode},
        checkpoint={"every": ROWS // 6},
        **({} if mode == "replace" else {"cdc": {"tracking_column": "stamp"}}),
        **({"partitions": {"every": "monthly", "start": "2026-01-01", "column": "day"}} if mode == "upsert" else {}),
    )

    def checksum(rows):
        return len(rows), hash(tuple(rows))

    kills, turn, before, seconds = 0, 0, None, 0.5
    while kills < KILLS:
        # Appends get new keys. The other modes change half of the old rows too.
        first = turn * ROWS // (1 if mode == "append" else 2)
        source.sql(f"""INSERT INTO t (id, v, day)
            SELECT n, md5(n || '/{turn}'), '2026-01-01'::date + (n + {turn} * 40) % 90
            FROM generate_series({first}, {first + ROWS - 1}) n
            ON CONFLICT (id) DO UPDATE SET stamp = excluded.stamp, v = excluded.v, day = excluded.day; ANALYZE t""")
        expected = checksum(source.sql("SELECT id, v FROM t ORDER BY id"))
        with start(workspace, source) as process:
            time.sleep(dice.uniform(0, seconds))
            process.kill()
        kills, turn = kills + (process.returncode == -signal.SIGKILL), turn + 1
        if mode == "replace" and store.exists():
            assert checksum(store.rows("id, v")) in (before, expected)
        wait_until(lambda: not source.sql(BUSY) and not target.sql(BUSY))
        outcome = workspace.run()
        assert "Waiting" not in outcome.stderr
        assert (before := checksum(store.rows("id, v"))) == expected
        seconds = max(seconds, outcome.asset["duration_ms"] / 1000)
    assert target.sql("SELECT 1 FROM pg_locks WHERE locktype = 'advisory'") == []
    with dg.DagsterInstance.get() as instance:
        assert instance.get_runs(dg.RunsFilter(statuses=[dg.DagsterRunStatus.STARTED])) == []


@pytest.mark.parametrize("passthrough", [True, False])
def test_ctrl_c_stops_a_stalled_read_and_the_tables_after_it(workspace, source, target, passthrough):
    source.sql("CREATE VIEW a AS SELECT 1 AS id FROM pg_sleep(600); CREATE TABLE b (id int)")
    workspace.pipeline(
        postgres("source", tables=["a", "b"]), postgres("target"), streaming={"passthrough": passthrough}
    )
    with start(workspace, source) as process:
        wait_until(lambda: source.sql(f"{BUSY} AND wait_event = 'PgSleep'"))
        process.send_signal(signal.SIGINT)
        _, stderr = process.communicate(timeout=30)
    assert process.returncode == 130 and b"Traceback" not in stderr
    wait_until(lambda: not source.sql(BUSY))
    assert target.sql("SELECT to_regclass('a'), to_regclass('b')") == [(None, None)]


def test_ctrl_c_stops_duckdb_too(workspace, source):
    endless = "SELECT sum(hash(range)) AS n FROM range(1000000000000000)"
    workspace.pipeline({"adapter_id": "duckdb", "config": {"custom_query": endless}}, postgres("source", table="out"))
    workspace.duck("SELECT 1")
    with start(workspace, source) as process:
        wait_until(lambda: source.sql(f"{BUSY} AND query LIKE 'COPY%'"))
        process.send_signal(signal.SIGINT)
        process.communicate(timeout=30)
    assert process.returncode == 130
