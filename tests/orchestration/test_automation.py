"""Schedules, sensors and checks, evaluated as the daemon does."""

import json
import time

import dagster as dg
import pytest

from openetl_dagster import build_definitions
from openetl_dagster.config.timing import Schedule
from tests.support.servers import wait_until
from tests.support.workspace import duck, file, postgres

TABLE = postgres("source", table="t")


@pytest.mark.parametrize(
    ("frequency", "at", "cron"),
    [
        ("hourly", None, "0 * * * *"),
        ("hourly", "15", "15 * * * *"),
        ("hourly", "00:30", "30 * * * *"),
        ("daily", "02:05", "5 2 * * *"),
        ("weekly", "Monday 23:00", "0 23 * * 1"),
        ("monthly", "6", "0 6 1 * *"),
    ],
)
def test_frequency_and_at_give_a_cron_line(frequency, at, cron):
    assert Schedule(frequency=frequency, at=at).expression == cron


class Daemon:
    """Ticks a sensor and runs what it asks for."""

    def __init__(self, workspace, instance):
        self.definitions, self.instance, self.cursor = build_definitions(workspace.config), instance, None

    def tick(self, sensor="p_sensor"):
        context = dg.build_sensor_context(self.instance, self.cursor, definitions=self.definitions)
        result = self.definitions.resolve_sensor_def(sensor).evaluate_tick(context)
        self.cursor = result.cursor or self.cursor
        return result

    def sync(self):
        """The tables that a tick synced, or None if it started no run."""
        for request in self.tick().run_requests:
            result = self.definitions.resolve_job_def("p_sync").execute_in_process(
                instance=self.instance,
                asset_selection=request.asset_selection,
                tags={**request.tags, "dagster/run_key": request.run_key},
                raise_on_error=False,
            )
            return sorted(event.asset_key.path[-1] for event in result.get_asset_materialization_events())
        return None


@pytest.fixture
def instance():
    with dg.instance_for_test() as fresh:
        yield fresh


def test_a_sensor_syncs_just_the_tables_that_changed(workspace, source, instance):
    source.sql("CREATE TABLE a (id int); CREATE TABLE b (id int); CREATE VIEW v AS TABLE b")
    workspace.pipeline(postgres("source", tables=["a", "b", "v"]), sensor={})
    daemon = Daemon(workspace, instance)
    assert [daemon.sync(), daemon.sync()] == [["a", "b", "v"], None]
    for change, rows in [("INSERT INTO b VALUES (1)", [(1,)]), ("UPDATE b SET id = 2", [(2,)]), ("TRUNCATE b", [])]:
        source.sql(change)
        assert wait_until(daemon.sync) == ["b", "v"]
        assert workspace.duck("FROM v") == rows


def test_a_sensor_tries_again_after_a_failure_and_never_overlaps(workspace, instance, monkeypatch):
    (workspace / "t_1.csv").write_text("id\n1\n")
    workspace.duck("CREATE TABLE t (id int CHECK (id > 1))")
    workspace.pipeline(file("t_*.csv"), {**duck(), "mode": "replace"}, sensor={"interval": "1h"})
    daemon = Daemon(workspace, instance)
    assert [daemon.sync(), daemon.sync(), daemon.sync()] == [[], [], None]
    (workspace / "t_1.csv").write_text("id\n22\n")
    assert [daemon.sync(), daemon.sync()] == [["t"], None]

    (workspace / "t_2.csv").write_text("id\n3\n")
    run = instance.add_run(dg.DagsterRun("p_sync", status=dg.DagsterRunStatus.STARTED))
    instance.report_engine_event("Still running.", run)
    assert daemon.sync() is None
    # A run that has been silent for this long was killed.
    later = time.time() + 600
    monkeypatch.setattr("openetl_dagster.orchestration.activity.time.time", lambda: later)
    assert daemon.sync() == ["t"]
    assert workspace.duck("FROM t ORDER BY id") == [(3,), (22,)]


def test_a_schedule_asks_for_a_sync_and_its_retries(workspace, instance):
    partitions = {"every": "daily", "start": "2026-01-01", "column": "at"}
    schedule = {"frequency": "daily", "at": "02:00", "timezone": "Europe/Oslo", "retry_on_failure": True}
    workspace.pipeline(TABLE, schedule=schedule, partitions=partitions)
    definitions = build_definitions(workspace.config)
    built = definitions.resolve_schedule_def("p_schedule")
    assert (built.cron_schedule, built.execution_timezone) == ("0 2 * * *", "Europe/Oslo")
    context = dg.build_schedule_context(instance, repository_def=definitions.get_repository_def())
    (request,) = built.evaluate_tick(context).run_requests
    assert request.tags["openetl/sync"] == "true" and request.tags["dagster/max_retries"] == "3"


def test_a_repeated_key_in_the_target_fails_its_check_and_the_run(workspace, source, target):
    source.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)")
    target.sql("CREATE TABLE t (id int)")
    workspace.pipeline(TABLE, {**postgres("target"), "mode": "upsert"})
    assert workspace.run().asset["checks"] == {"unique_key": True}
    target.sql("INSERT INTO t VALUES (7), (7)")
    assert "1 values of (id) are in public.t more than once" in workspace.fail()


def test_freshness_fails_on_old_rows_and_when_syncs_stop(workspace, source, target, instance):
    source.sql("CREATE TABLE t AS SELECT now() - interval '2 days' AS at")
    checks = {"freshness": "1h", "newest_row": "1d"}
    workspace.pipeline(TABLE, postgres("target"), cdc={"tracking_column": "at"}, checks=checks)
    assert workspace.run().asset["checks"] == {"freshness": False}
    source.sql("INSERT INTO t VALUES (now())")
    daemon = Daemon(workspace, instance)
    result = daemon.definitions.resolve_job_def("p_sync").execute_in_process(instance=instance)
    assert [check.passed for check in result.get_asset_check_evaluations()] == [True]
    assert daemon.tick("p_freshness").asset_events == []

    ((state,),) = target.sql("SELECT state FROM _openetl_state")
    aged = json.dumps({**json.loads(state), "synced_at": "2020-01-01T00:00:00+00:00"})
    target.sql("UPDATE _openetl_state SET state = %s", [aged])
    assert [event.passed for event in daemon.tick("p_freshness").asset_events] == [False]
