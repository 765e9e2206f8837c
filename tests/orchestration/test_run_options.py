"""What the command line and the launchpad can ask of a run, and what a run reads anew."""

import datetime as dt
import os
from unittest import mock

import dagster as dg
import pytest

from openetl_dagster import build_definitions
from tests.support.servers import PASSWORD
from tests.support.workspace import file, postgres

TODAY = dt.datetime.now(dt.UTC).date()


def test_drop_missing_lets_a_full_refresh_give_up_files_that_are_gone(workspace):
    for number in (1, 2, 3):
        (workspace / f"t_{number}.csv").write_text(f"id\n{number}\n")
    workspace.pipeline(file("t_*.csv"), cdc={})
    workspace.run()
    (workspace / "t_1.csv").unlink()
    assert "--full-refresh" in workspace.fail("--drop-missing", status=2)
    workspace.run("--full-refresh", "--drop-missing")
    assert workspace.duck("SELECT id FROM t ORDER BY id") == [(2,), (3,)]

    (workspace / "t_2.csv").unlink()
    job = build_definitions(workspace.config).resolve_job_def("p_sync")
    for full_refresh, ids in ((False, [(2,), (3,)]), (True, [(3,)])):
        options = {"p_options": {"config": {"full_refresh": full_refresh, "drop_missing": True}}}
        assert job.execute_in_process({"resources": options}, raise_on_error=False).success == full_refresh
        assert workspace.duck("SELECT id FROM t ORDER BY id") == ids


@pytest.mark.parametrize("mode", ["upsert", "append"])
def test_a_run_of_the_latest_partition_reads_its_window_and_every_change(workspace, source, mode):
    old = TODAY - dt.timedelta(days=2)
    source.sql(f"""CREATE TABLE t (id int PRIMARY KEY, day date, version int);
        INSERT INTO t VALUES (1, '{old}', 5000), (2, '{TODAY}', 5000)""")
    partitions = {"every": "daily", "start": str(old), "column": "day"}
    target = {"adapter_id": "duckdb", "mode": mode}
    workspace.pipeline(postgres("source", table="t"), target, partitions=partitions, cdc={"tracking_column": "version"})
    workspace.run()
    # Only a sync finds the first of these, and only a backfill the second.
    source.sql(f"INSERT INTO t VALUES (3, '{old}', 5001), (4, '{TODAY}', 1)")
    assert workspace.run("--partition", str(old + dt.timedelta(days=1))).asset["loaded_count"] == 0
    assert workspace.run("--partition", str(TODAY)).asset["loaded_count"] == 2
    assert workspace.duck("FROM t ORDER BY id") == source.sql("TABLE t ORDER BY id")


def test_dagsters_copy_of_the_env_file_does_not_hide_a_correction(workspace, source):
    source.sql("CREATE TABLE t AS SELECT 1 AS id")
    login = source.credential["credentials"] | {"password": "${SOURCE_PASSWORD}"}
    workspace.vault(source={"type": "basic", "credentials": login})
    workspace.pipeline(postgres("source", table="t"))
    (workspace / ".env").write_text("SOURCE_PASSWORD=mistyped")
    # `dagster dev` does this before it loads definitions.
    with mock.patch.dict(os.environ, SOURCE_PASSWORD="mistyped"):
        job = build_definitions(workspace.config).resolve_job_def("p_sync")
        assert not job.execute_in_process(raise_on_error=False).success
        (workspace / ".env").write_text(f"SOURCE_PASSWORD='{PASSWORD}'")
        assert job.execute_in_process().success


def test_a_copy_of_a_finished_commands_run_is_not_taken_for_killed(workspace, dagster_home):
    workspace.pipelines({"id": "p", "data": [{"id": 1}]})
    workspace.run()
    with dg.DagsterInstance.from_config(str(dagster_home)) as instance:
        (first,) = instance.get_runs(limit=1)
        tags = {"openetl/process": first.tags["openetl/process"].rpartition(":")[0] + ":4194305"}
        origin = dg.reconstructable(launched).get_python_origin()
        copy = instance.create_run_for_job(launched, tags=tags, job_code_origin=origin)
        killed = instance.create_run_for_job(launched, tags=tags)
        workspace.cli("status")
        assert [instance.get_run_by_id(run.run_id).is_finished for run in (copy, killed)] == [False, True]
        instance.report_run_canceled(copy)


@dg.job
def launched():
    pass
