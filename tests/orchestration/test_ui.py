"""`openetl ui` with its real daemon, seen through a real browser."""

import datetime as dt
import re

from tests.support.servers import wait_until
from tests.support.ui import graphql, served
from tests.support.workspace import postgres

RUNS = """query ($job: String!) { runsOrError(filter: {pipelineName: $job}) {
    ... on Runs { results { id status tags { key value } } } } }"""
FILLED = (
    '{ assetNodeOrError(assetKey: {path: ["days", "t"]}) { ... on AssetNode { partitionStats { numMaterialized } } } }'
)


def test_the_ui_shows_the_graph_and_the_history_of_run(workspace, monkeypatch, request):
    monkeypatch.delenv("DAGSTER_HOME")
    assert workspace.cli("demo", ".").status == 0
    page = request.getfixturevalue("page")
    with served(workspace) as url:
        page.goto(f"{url}/locations/openetl/asset-groups/shop")
        for table in ("customers", "products", "orders"):
            page.get_by_text(table, exact=True).first.wait_for()
        page.goto(f"{url}/assets/shop/products")
        page.get_by_text("DECIMAL(10,2)").first.wait_for()
        page.goto(f"{url}/runs")
        page.get_by_text("exports_sync").first.wait_for()
        assert page.get_by_text("Success", exact=True).count() >= 2


def test_the_daemon_ticks_and_the_ui_backfills_and_cancels(workspace, source, target, page):
    start = dt.datetime.now(dt.UTC).date() - dt.timedelta(days=6)
    source.sql(f"""CREATE TABLE t AS SELECT n AS id, '{start}'::date + n AS day FROM generate_series(0, 6) n;
        CREATE VIEW slow AS SELECT n AS id FROM generate_series(1, 99999) n UNION ALL SELECT 0 FROM pg_sleep(600)""")

    def pipeline(name, table="t", **keys):
        into = postgres("target", table=name)
        return {"id": name, "source": postgres("source", table=table), "target": into, **keys}

    workspace.pipelines(
        pipeline("timed", schedule={"cron": "* * * * *"}),
        pipeline("watched", sensor={"interval": "2s"}),
        pipeline("days", partitions={"every": "daily", "start": str(start), "column": "day"}),
        pipeline("slow", "slow"),
    )

    def runs(job, status):
        found = graphql(url, RUNS, job=job)["runsOrError"]["results"]
        return [{tag["key"]: tag["value"] for tag in run["tags"]} for run in found if run["status"] == status]

    def rows(table):
        return target.sql("SELECT to_regclass(%s)", [table]) != [(None,)] and target.sql(f"TABLE {table} ORDER BY id")

    with served(workspace) as url:
        page.goto(f"{url}/assets/days/t?view=partitions")
        page.locator("button", has_text="Materialize").first.click()
        page.get_by_role("dialog").locator("button", has_text=re.compile("^All$")).click()
        page.get_by_role("dialog").locator("button", has_text="Launch").click()
        wait_until(lambda: graphql(url, FILLED)["assetNodeOrError"]["partitionStats"]["numMaterialized"] == 7, 120)
        page.goto(f"{url}/assets/days/t?view=partitions")
        page.get_by_text("Materialized (7)").wait_for()
        assert rows("days") == source.sql("TABLE t ORDER BY id")

        assert wait_until(lambda: runs("watched_sync", "SUCCESS"), 120)[0]["dagster/sensor_name"] == "watched_sensor"
        source.sql("INSERT INTO t VALUES (7)")
        wait_until(lambda: rows("watched") == source.sql("TABLE t ORDER BY id"), 120)

        page.goto(f"{url}/assets/slow/slow")
        page.locator("button", has_text="Materialize").first.click()
        sleeping = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep'"
        wait_until(lambda: source.sql(sleeping), 120)
        (running,) = [
            run for run in graphql(url, RUNS, job="__ASSET_JOB")["runsOrError"]["results"] if run["status"] == "STARTED"
        ]
        page.goto(f"{url}/runs/{running['id']}")
        page.locator("button", has_text="Terminate").first.click()
        page.get_by_role("dialog").locator("button", has_text=re.compile("Terminate")).click()
        wait_until(lambda: runs("__ASSET_JOB", "CANCELED") and not source.sql(sleeping), 120)
        assert rows("slow") is False

        assert wait_until(lambda: runs("timed_sync", "SUCCESS"), 120)[0]["dagster/schedule_name"] == "timed_schedule"
        assert rows("timed")[:7] == rows("days")
