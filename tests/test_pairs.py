"""Features in pairs. Masks with the log are in tests/log, and `verify` with a cursor and filters in tests/verify."""

import datetime

import pytest

from openetl_dagster.core.partitions import Window
from tests.adapters.saas import fake_stripe
from tests.adapters.saas.using import api_key, connector
from tests.engine.incremental.test_resume import die
from tests.support.connectors import Script, person, scripted, state, stream
from tests.support.targets import SOURCE, change, stored_rows
from tests.support.workspace import duck, file, postgres

__all__ = ["change"]


def test_a_resumed_load_quarantines_each_bad_row_once(workspace, source, target):
    source.sql("CREATE TABLE t AS SELECT n AS id, md5(n::text) AS v FROM generate_series(1, 8000) AS n")
    source.sql("UPDATE t SET v = NULL WHERE id IN (5, 7990); ALTER TABLE t ADD PRIMARY KEY (id)")
    source.sql("CLUSTER t USING t_pkey; ANALYZE t")
    checked = postgres("source", table="t") | {"validation": {"schema": {"v": {"type": "text", "required": True}}}}
    workspace.pipeline(
        checked, postgres("target"), checkpoint={"every": 1000}, error_handling={"on_error": "quarantine"}
    )
    die(workspace, at=6000)
    metrics = workspace.sync().metrics
    assert metrics.resumed_count > 2000 and metrics.error_count == 2
    assert target.sql("TABLE t ORDER BY id") == source.sql("SELECT * FROM t WHERE v IS NOT NULL ORDER BY id")
    rejects = workspace.cli("rejects", "list", "--json").json["rejects"]
    assert sorted(reject["row"]["id"] for reject in rejects) == ["5", "7990"]


def test_a_backfill_and_a_sync_of_a_history_make_each_version_once(workspace, change):
    change("CREATE TABLE t (id integer PRIMARY KEY, name text, seen timestamp)")
    change("INSERT INTO t VALUES (1, 'Ada', '2026-01-01'), (2, 'Bo', '2026-01-01'), (3, 'Cy', '2026-01-05')")
    partitions = {"every": "daily", "start": "2026-01-01"}
    workspace.pipeline(SOURCE, duck() | {"mode": "history"}, cdc={"tracking_column": "seen"}, partitions=partitions)
    workspace.sync()
    change("UPDATE t SET name = 'Al' WHERE id = 1; UPDATE t SET name = 'Bob', seen = '2026-01-06' WHERE id = 2")
    day = datetime.datetime(2026, 1, 1, tzinfo=datetime.UTC)
    select = "SELECT name, _openetl_valid_to IS NULL FROM t ORDER BY id, _openetl_valid_from"
    # Bo has left the window, so the backfill fetches that row too, and does not take it for deleted.
    versions = [("Ada", False), ("Al", True), ("Bo", False), ("Bob", True), ("Cy", True)]
    workspace.sync(window=Window(day, day + datetime.timedelta(days=1)))
    assert workspace.duck(select) == versions
    workspace.sync()
    assert workspace.duck(select) == versions


def test_verify_within_one_engine_heeds_the_filters(workspace, source, target):
    source.sql("CREATE TABLE t (id integer PRIMARY KEY, kind text)")
    source.sql("INSERT INTO t VALUES (1, 'real'), (2, 'test'), (3, NULL), (4, 'real')")
    filters = [{"field": "kind", "operator": "!=", "value": "test"}]
    workspace.pipeline(postgres("source", table="t") | {"filters": filters}, postgres("target"))
    workspace.sync()
    assert workspace.cli("verify").status == 0
    source.sql("UPDATE t SET kind = CASE id WHEN 1 THEN 'test' ELSE 'real' END WHERE id < 3")
    report = workspace.cli("verify", "--repair", "--json").asset
    assert (report["extra_keys"], report["missing_keys"], report["ok"]) == ([{"id": "1"}], [{"id": "2"}], True)
    assert target.sql("TABLE t ORDER BY id") == [(2, "real"), (4, "real")]


@pytest.mark.parametrize("extension", ["csv", "parquet"])
def test_a_saas_source_keeps_a_file_current(workspace, extension):
    with fake_stripe.Stripe() as stripe:
        stripe.add("invoice")
        stripe.add("invoice")
        workspace.vault(stripe=api_key(fake_stripe.KEY))
        workspace.pipeline(connector(stripe, "stripe", "invoices"), file(f"invoices.{extension}"), cdc={})
        workspace.sync()
        before = {row["id"]: row["status"] for row in stored_rows(workspace)}
        stripe.change("invoice", "invoice_1", "paid", status="paid")
        assert workspace.sync().metrics.loaded_count == 1
        assert {row["id"]: row["status"] for row in stored_rows(workspace)} == before | {"invoice_1": "paid"}
        assert workspace.cli("verify", "--json").asset["equal_count"] == 2


def test_a_connector_feeds_a_history(workspace):
    script = Script(workspace.folder)
    script.offers(stream())
    workspace.pipeline(scripted(), duck() | {"mode": "history"}, cdc={})
    script.reads(person(1, "Ada"), person(2, "Bo"), state({"at": 1}))
    workspace.sync()
    script.reads(person(1, "Al", 2), state({"at": 2}))
    workspace.sync()
    versions = workspace.duck("SELECT name, _openetl_valid_to IS NULL FROM t ORDER BY id, seen")
    assert versions == [("Ada", False), ("Al", True), ("Bo", True)]
