"""Tables that come to a wildcard's source, or leave it."""

import dagster as dg

from tests.orchestration.test_automation import Daemon
from tests.support.workspace import postgres

ALL = postgres("source", tables=["*"])


def test_run_reports_a_dropped_table_once_whoever_saw_it_first(workspace, source, receiver, dagster_home):
    source.sql("CREATE TABLE kept AS SELECT 1 AS id; CREATE TABLE lost AS SELECT 2 AS id")
    workspace.pipeline(ALL, overrides={"lost": {"description": "Soon gone."}}, **receiver.keys)
    workspace.run()
    source.sql("DROP TABLE lost")
    assert workspace.cli("discover").status == 0
    workspace.run("--dry-run")
    assert "schema_change" not in receiver.take()

    assert 'p/lost: table "lost" is gone from the source' in workspace.run().stderr
    (told,) = receiver.take()["schema_change"]["data"]["assets"]
    assert (told["key"], told["table"]) == ("p/lost", "lost")
    with dg.DagsterInstance.from_config(str(dagster_home)) as instance:
        (record,) = instance.fetch_observations(dg.AssetKey(["p", "lost"]), limit=1).records
    assert record.asset_observation.metadata["schema_changes"].value == 'table "lost" is gone from the source'
    assert workspace.duck("FROM lost") == [(2,)]
    assert "lost" not in workspace.run().stderr and "schema_change" not in receiver.take()

    source.sql("DROP TABLE kept")
    assert 'table "kept" is gone' in workspace.fail()


def test_a_schedule_syncs_a_new_table_as_soon_as_it_is_an_asset(workspace, source, receiver):
    source.sql("CREATE TABLE kept AS SELECT 1 AS id; CREATE TABLE lost AS SELECT 2 AS id")
    workspace.pipeline(ALL, schedule={"frequency": "daily"}, **receiver.keys)
    workspace.cli("discover")
    with dg.DagsterInstance.ephemeral() as instance:
        daemon = Daemon(workspace, instance)
        source.sql("DROP TABLE lost; CREATE TABLE new AS SELECT 3 AS id")
        assert daemon.run(daemon.tick_schedule()) == ["kept"]
        assert receiver.take()["schema_change"]["data"]["assets"][0]["table"] == "lost"
        assert "Reload the code location" in daemon.tick("p_tables").skip_message

        reloaded = Daemon(workspace, instance)
        assert [reloaded.sync("p_tables"), reloaded.sync("p_tables")] == [["new"], None]
        assert reloaded.run(reloaded.tick_schedule()) == ["kept", "new"]
    assert workspace.duck("FROM new") == [(3,)]


def test_a_wildcard_that_matches_nothing_yet_finds_its_first_table(workspace, source):
    workspace.pipeline(ALL, sensor={})
    workspace.cli("discover")
    with dg.DagsterInstance.ephemeral() as instance:
        daemon = Daemon(workspace, instance)
        source.sql("CREATE TABLE first AS SELECT 1 AS id")
        assert "tables have changed" in daemon.tick("p_tables").skip_message
        assert Daemon(workspace, instance).sync() == ["first"]


def test_a_new_table_that_cannot_be_planned_is_reported_and_stops_no_other(workspace, source, receiver):
    source.sql("CREATE TABLE a AS SELECT 1 AS id")
    other = {"id": "other", "data": [{"id": 1}], "target": {"adapter_id": "duckdb", "config": {"table": "taken"}}}
    workspace.pipelines(other, {"id": "p", "source": ALL, "sensor": {}, **receiver.keys})
    workspace.cli("discover", "p")
    source.sql("CREATE TABLE taken (id int)")
    with dg.DagsterInstance.ephemeral() as instance:
        assert Daemon(workspace, instance).sync() == ["a"]
        assert "New tables are not synced" in receiver.take()["error"]["text"]
        Daemon(workspace, instance).tick()
    assert receiver.take() == {}
