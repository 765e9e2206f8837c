"""A real `openetl run` is killed or interrupted, and a rerun leaves the target right.

Kills at every moment of a run, in every mode and target, are part of the contract suite's random histories.
"""

import os
import signal
import subprocess
import time
from contextlib import contextmanager

import dagster as dg
import pytest

from tests.support.servers import wait_until
from tests.support.workspace import OPENETL, postgres

ROWS = 30000
KILLER = """
import os, signal

def kill(chunk):
    if chunk["extracted_count"] > float(os.environ.get("KILL_AFTER_ROWS", "inf")):
        os.kill(os.getpid(), signal.SIGKILL)
"""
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


@pytest.mark.parametrize(
    ("store", "mode"), [("postgresql", "append"), ("duckdb", "replace"), ("parquet", "upsert")], indirect=["store"]
)
def test_a_killed_run_leaves_no_lock_and_no_run_that_seems_to_go_on(workspace, source, target, store, mode):
    source.sql("CREATE TABLE t (id int PRIMARY KEY, stamp bigserial, v text, day date)")
    (workspace / "killer.py").write_text(KILLER)
    workspace.pipeline(
        postgres("source", table="t"),
        {**store.target, "mode": mode},
        checkpoint={"every": ROWS // 6},
        streaming={"chunk_size": ROWS // 6, "on_chunk": "killer:kill"},
        **({} if mode == "replace" else {"cdc": {"tracking_column": "stamp"}}),
        **({"partitions": {"every": "monthly", "start": "2026-01-01", "column": "day"}} if mode == "upsert" else {}),
    )

    def write(turn):
        # Appends get new keys. The other modes change half of the old rows too.
        first = turn * ROWS // (1 if mode == "append" else 2)
        source.sql(f"""INSERT INTO t (id, v, day)
            SELECT n, md5(n || '/{turn}'), '2026-01-01'::date + (n + {turn} * 40) % 90
            FROM generate_series({first}, {first + ROWS - 1}) n
            ON CONFLICT (id) DO UPDATE SET stamp = excluded.stamp, v = excluded.v, day = excluded.day; ANALYZE t""")
        return source.sql("SELECT id, v FROM t ORDER BY id")

    old = write(0)
    workspace.run()
    new = write(1)
    assert workspace.process("run", env=os.environ | {"KILL_AFTER_ROWS": str(ROWS // 2)}).status == -signal.SIGKILL
    assert store.rows("id, v") == old
    wait_until(lambda: not source.sql(BUSY) and not target.sql(BUSY))
    outcome = workspace.run()
    assert "Waiting" not in outcome.stderr and outcome.asset["resumed_count"] > 0
    assert store.rows("id, v") == new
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
        wait_until(lambda: source.sql(f"{BUSY} AND query LIKE '%COPY %'"))
        process.send_signal(signal.SIGINT)
        process.communicate(timeout=30)
    assert process.returncode == 130
