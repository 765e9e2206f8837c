"""The stack of deploy/, with its real processes."""

import datetime as dt

import pytest

from scripts.cluster import cluster
from tests.support.servers import free_port, required, wait_until
from tests.support.ui import graphql
from tests.support.workspace import postgres

RUNS = "{ runsOrError { ... on Runs { results { id status jobName } } } }"
BACKFILL = """mutation ($keys: [String!]) { launchPartitionBackfill(backfillParams: {
    assetSelection: [{path: ["days", "t"]}], partitionNames: $keys})
    { ... on LaunchBackfillSuccess { backfillId } } }"""
BACKFILLS = "{ partitionBackfillsOrError { ... on PartitionBackfills { results { status } } } }"
LAUNCH = """mutation { launchRun(executionParams: {selector: {repositoryLocationName: "openetl",
    repositoryName: "__repository__", jobName: "whole_sync"}}) { ... on LaunchRunSuccess { run { id } } } }"""
# A step that stops in the middle of a load for as long as a file is there, and says on which worker.
GATE = """
import os, pathlib, time

def wait(rows):
    folder = pathlib.Path(__file__).parent
    if rows[0]["id"] > 100:
        (folder / "worker").write_text(str(os.getpgid(0)))
        while (folder / "closed").exists():
            time.sleep(0.05)
"""


@pytest.mark.timeout(600)
def test_a_backfill_outlives_its_worker_and_a_sync_outlives_redis(workspace, source, target, monkeypatch):
    monkeypatch.setenv("DAGSTER_EVENT_LOG_CONSUMER_DAEMON_INTERVAL_SECONDS", "1")
    start = dt.datetime.now(dt.UTC).date() - dt.timedelta(days=5)
    source.sql(f"CREATE TABLE t AS SELECT n AS id, '{start}'::date + n % 6 AS day FROM generate_series(1, 600) n")
    source.sql("ALTER TABLE t ADD PRIMARY KEY (id)")
    (workspace / "gate.py").write_text(GATE)
    common = {
        "source": postgres("source", table="t"),
        "hooks": {"onload": "gate:wait"},
        "streaming": {"chunk_size": 100},
    }
    partitions = {"every": "daily", "start": str(start), "column": "day"}
    workspace.pipelines(
        {"id": "days", "target": postgres("target"), "partitions": partitions, **common},
        {"id": "whole", "target": postgres("target", table="whole"), **common},
    )
    worker, closed = workspace / "worker", workspace / "closed"

    with required(cluster(workspace.config, free_port())) as stack:

        def statuses(job):
            runs = graphql(stack.url, RUNS)["runsOrError"]["results"]
            return [run["status"] for run in reversed(runs) if run["jobName"] == job]

        def held_up():
            group = int(wait_until(lambda: worker.exists() and worker.read_text(), 180, "a run"))
            worker.unlink()
            return next(name for name, process in stack.processes.items() if process.pid == group)

        closed.touch()
        graphql(stack.url, BACKFILL, keys=[str(start + dt.timedelta(days=n)) for n in range(6)])
        victim = held_up()
        stack.kill(victim)
        assert held_up() != victim
        assert target.sql("SELECT to_regclass('t')") == [(None,)]
        closed.unlink()
        wait_until(lambda: statuses("__ASSET_JOB") == ["FAILURE", "SUCCESS"], 180, "the retry")
        assert target.sql("TABLE t ORDER BY id") == source.sql("TABLE t ORDER BY id")

        closed.touch()
        worker.unlink(missing_ok=True)
        graphql(stack.url, LAUNCH)
        held_up()
        stack.restart_redis()
        closed.unlink()
        wait_until(lambda: statuses("whole_sync")[-1] == "SUCCESS", 180, "the sync")
        assert target.sql("TABLE whole ORDER BY id") == source.sql("TABLE t ORDER BY id")
        graphql(stack.url, LAUNCH)
        wait_until(lambda: statuses("whole_sync").count("SUCCESS") == 2, 180, "a run through the new Redis")

        done = [{"status": "COMPLETED_SUCCESS"}]
        wait_until(lambda: graphql(stack.url, BACKFILLS)["partitionBackfillsOrError"]["results"] == done, 90)
        assert {*statuses("whole_sync"), *statuses("__ASSET_JOB")} == {"SUCCESS", "FAILURE"}
        assert any(name.endswith(".err") for name in stack.logs.names("compute-logs/"))
    assert not (workspace / ".openetl").exists()
