"""Webhooks, `openetl status` and its metrics."""

import dagster as dg
import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

from openetl_dagster import build_definitions
from openetl_dagster.orchestration import activity
from openetl_dagster.orchestration.instance import dagster_home, open_instance
from openetl_dagster.project.project import Project
from tests.support.docs import example
from tests.support.servers import HOST, free_port, running
from tests.support.webhooks import EVENTS, SECRET
from tests.support.workspace import OPENETL, postgres


def test_each_kind_of_event_is_one_signed_message_a_run(workspace, source, receiver):
    source.sql('CREATE TABLE a AS SELECT 1 AS id; CREATE TABLE "<!channel>" AS SELECT 1 AS id')
    rules = {"validation": {"schema": {"id": {"type": "integer", "required": True}}}}
    workspace.pipeline(postgres("source", tables=["a", "<!channel>"]) | rules, postgres("target"), **receiver.keys)
    workspace.run("--dry-run")
    receiver.fault(500)
    receiver.fault("drop", after=1)
    workspace.run()
    (message,) = receiver.take().values()
    assert len({request.headers["webhook-id"] for request in receiver.requests}) == 1
    assert "p/&lt;!channel&gt;: Loaded 1 rows." in message["text"]
    assert {(one["key"], one["loaded_count"]) for one in message["data"]["assets"]} == {("p/a", 1), ("p/<!channel>", 1)}

    source.sql('ALTER TABLE a ADD note text; INSERT INTO a VALUES (NULL); DROP TABLE "<!channel>"')
    workspace.fail()
    told = {event: message["data"]["assets"][0] for event, message in receiver.take().items()}
    assert {event: asset["key"] for event, asset in told.items()} == dict.fromkeys(EVENTS, "p/a") | {
        "error": "p/<!channel>"
    }
    assert (told["error"]["code"], told["check_failed"]["check"]) == ("NOT_FOUND", "validation")
    assert '"note"' in told["schema_change"]["message"]


def test_a_dead_webhook_fails_no_sync_and_keeps_its_path_secret(workspace, receiver):
    keys = receiver.keys | {"webhooks": [{"url": f"http://{HOST}:{free_port()}/private-path", "events": "complete"}]}
    workspace.pipelines({"id": "p", "data": [{"id": 1}], **keys})
    said = workspace.run().stderr
    assert "missed the complete event" in said and "private-path" not in said
    assert workspace.duck("FROM p") == [(1,)]


def test_a_failure_before_the_run_and_a_run_that_dies_are_told_too(workspace, source, receiver):
    workspace.pipeline(postgres("source", tables=["nothing*"]), **receiver.keys)
    workspace.fail()
    assert "No table matches" in receiver.take()["error"]["text"]

    workspace.pipelines({"id": "p", "data": [{"id": 1}], **receiver.keys})
    definitions = build_definitions(workspace.config)
    with dg.DagsterInstance.ephemeral() as instance:
        run = instance.create_run_for_job(definitions.resolve_job_def("p_sync"))
        event = instance.report_run_failed(run, "Its worker is gone.")
        run = run.with_tags({"dagster/will_retry": "true"})
        context = dg.build_run_status_sensor_context("p_alarm", event, instance, run).for_run_failure()
        definitions.resolve_sensor_def("p_alarm")(context)
    assert (
        receiver.take()["error"]["text"] == "Pipeline p failed.\np/p: Its worker is gone. Another run takes its place."
    )


def test_a_run_of_a_command_that_fell_silent_gives_up_its_place_in_the_queue(workspace, monkeypatch):
    from openetl_dagster.orchestration.workers import WorkerLauncher

    monkeypatch.setattr(activity, "HEARTBEAT_SECONDS", 0.01)
    workspace.pipelines({"id": "p", "data": [{"id": 1}]})
    workspace.run()
    with open_instance(dagster_home(Project(workspace.config))) as instance:
        (run,), launcher = instance.get_runs(limit=1), WorkerLauncher("dagster", "memory://")
        launcher.register_instance(instance)
        assert "Still running." in [entry.user_message for entry in instance.all_logs(run.run_id)]
        for seconds, last in ((60, "RUNNING"), (0, "NOT_FOUND")):
            monkeypatch.setattr(activity, "HEARTBEAT_SECONDS", seconds)
            assert [launcher.check_run_worker_health(run).status.value for _ in range(2)] == ["RUNNING", last]


def test_the_docs_example_tells_of_an_error(workspace, source, receiver, monkeypatch):
    monkeypatch.setenv("SLACK_URL", receiver.keys["webhooks"][0]["url"])
    monkeypatch.setenv("WEBHOOK_SECRET", SECRET)
    workspace.vault(shop=source)
    workspace.pipelines(*example("monitoring", "webhooks"))
    workspace.fail()
    assert list(receiver.take()) == ["error"]


def test_status_shows_the_last_run_lag_rows_and_rejects(workspace, source):
    source.sql("CREATE TABLE good AS SELECT nullif(n, 3) AS id FROM generate_series(1, 5) n")
    rules = {"validation": {"schema": {"id": {"type": "integer", "required": True}}}}
    keys = {"target": postgres("target"), "error_handling": {"on_error": "quarantine"}}
    workspace.pipelines(
        {"id": "seen", "source": postgres("source", tables=["good", "gone"]) | rules, **keys},
        {"id": "unseen", "data": [{"id": 1}]},
    )
    workspace.fail("seen")
    workspace.cli("run", "unseen", "--dry-run")
    outcome = workspace.cli("status", "--json")
    shown = [[one[name] for name in ("key", "last_run", "rows", "rejects")] for one in outcome.json["assets"]]
    assert shown == [
        ["seen/good", "success", 4, 1],
        ["seen/gone", "failure", None, 0],
        ["unseen/unseen", "never", None, 0],
    ]
    assert outcome.status == 1
    assert [one["lag_seconds"] is None for one in outcome.json["assets"]] == [False, True, True]
    assert not (workspace / "warehouse.duckdb").exists()

    def samples(text):
        families = text_string_to_metric_families(text)
        return {(one.name, one.labels["table"]): one.value for family in families for one in family.samples}

    expected = {("openetl_rows", "good"): 4, ("openetl_rejects", "good"): 1, ("openetl_last_run_failed", "gone"): 1}
    assert samples(workspace.cli("status", "--prometheus").stdout).items() >= expected.items()
    port = free_port()
    with running([OPENETL, "status", "--serve", str(port)], port, cwd=workspace.folder):
        assert samples(requests.get(f"http://{HOST}:{port}/metrics").text).items() >= expected.items()
        source.sql("CREATE TABLE gone AS SELECT 1 AS id")
        workspace.run("seen")
        assert samples(requests.get(f"http://{HOST}:{port}/metrics").text)["openetl_last_run_failed", "gone"] == 0


def test_a_dry_run_does_not_hide_a_failure_from_status(workspace, source):
    workspace.pipeline(postgres("source", table="late"))
    workspace.fail()
    source.sql("CREATE TABLE late AS SELECT 1 AS id")
    workspace.run("--dry-run")
    assert workspace.cli("status", "--json").asset["last_run"] == "failure"


@pytest.mark.parametrize("change", ["DROP note", "RENAME note TO remark"])
def test_a_column_that_is_gone_is_told_three_ways_with_its_table(workspace, source, receiver, change):
    source.sql("CREATE TABLE t AS SELECT 1 AS id, 'a' AS note, now() AS at; ALTER TABLE t ADD PRIMARY KEY (id)")
    workspace.pipeline(postgres("source", table="t"), cdc={"tracking_column": "at"}, **receiver.keys)
    workspace.run()
    source.sql(f"ALTER TABLE t {change}")
    assert any("main.t" in line and '"note"' in line for line in workspace.run().stderr.splitlines())
    (told,) = receiver.take()["schema_change"]["data"]["assets"]
    assert (told["key"], told["table"]) == ("p/t", "t") and '"note"' in told["message"]
    with open_instance(dagster_home(Project(workspace.config))) as instance:
        made = instance.get_latest_materialization_event(dg.AssetKey(["p", "t"])).asset_materialization
    assert '"note"' in made.metadata["schema_changes"].value
