"""What each policy does with a row that a step, the source or the target cannot take."""

import hashlib
import hmac

import dagster as dg
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from openetl_dagster import build_definitions
from tests.support.workspace import duck, file, postgres

KEY = "a key for the tests"
TO_NUMBER = [{"type": "cast", "options": {"field": "n", "type": "integer"}}]
HASH_EMAIL = [{"field": "email", "type": "hash", "options": {"key": KEY}}]
TABLE = postgres("source", table="t")


def hashed(text):
    return hmac.new(KEY.encode(), text.encode(), hashlib.sha256).hexdigest()


def policy(name, **more):
    return {"error_handling": {"on_error": name, **more}}


def rejects(workspace):
    return workspace.cli("rejects", "list", "--json").json["rejects"]


@pytest.fixture(autouse=True)
def table(source):
    source.sql("""CREATE TABLE t (id int PRIMARY KEY, n text, email text, at timestamptz DEFAULT '2026-01-01');
        INSERT INTO t VALUES (1, '1', 'a@x'), (2, 'abc', 'B@x'), (3, '3', 'c@x'), (4, NULL, NULL)""")


@pytest.mark.parametrize(
    ("name", "rows", "errors"),
    [
        ("skip_row", [(1, 1), (3, 3), (4, None)], 1),
        ("quarantine", [(1, 1), (3, 3), (4, None)], 1),
        ("skip_batch", [(3, 3), (4, None)], 2),
        ("ignore", [(1, 1), (2, None), (3, 3), (4, None)], 1),
    ],
)
def test_each_policy(workspace, store, name, rows, errors):
    source = {**TABLE, "transform": TO_NUMBER}
    workspace.pipeline(source, store.target, streaming={"chunk_size": 2}, **policy(name))
    outcome = workspace.run()
    assert (store.rows("id, n"), outcome.asset["error_count"]) == (rows, errors)
    assert 'step 1 (cast): column "n"' in outcome.stderr
    assert len(rejects(workspace)) == (name == "quarantine")


def test_by_default_a_bad_row_stops_the_run_before_anything_shows(workspace, store):
    workspace.pipeline({**TABLE, "transform": TO_NUMBER}, store.target, streaming={"chunk_size": 1})
    message = workspace.fail()
    assert 'step 1 (cast): column "n"' in message and "abc" not in message and not store.exists()
    workspace.pipeline({**TABLE, "transform": TO_NUMBER}, store.target, **policy("skip_row", max_errors=0))
    assert "max_errors" in workspace.fail()


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ('{**row, "n": "-1"}', [1, -1, 3, None]),
        ("None", [1, 3, None]),
        ('"quarantine"', [1, 3, None]),
        ('"fail"', None),
    ],
)
def test_a_handler_gets_the_row_and_the_error(workspace, module, answer, expected):
    name = module(f"""
        def handle(row, error):
            assert (row["id"], error.context["column"], error.context["step"]) == (2, "n", "step 1 (cast)")
            return {answer}""")
    workspace.pipeline({**TABLE, "transform": TO_NUMBER}, **policy(f"{name}:handle"))
    if expected is None:
        assert 'column "n"' in workspace.fail()
        return
    workspace.run()
    assert [n for (n,) in workspace.duck("SELECT n FROM t ORDER BY id")] == expected
    assert len(rejects(workspace)) == ("quarantine" in answer)


@pytest.mark.parametrize("strict", [True, False])
def test_validation_gathers_unless_strict_and_reports_as_a_check(workspace, strict):
    rules = {"schema": {"id": {"max": 3}, "email": {"required": True, "pattern": "[a-z]@x"}}, "strict": strict}
    for name, severity in (("fail", "ERROR"), ("skip_row", "WARN")):
        workspace.pipeline({**TABLE, "validation": rules}, streaming={"chunk_size": 1}, **policy(name))
        with dg.instance_for_test() as instance:
            job = build_definitions(workspace.config).resolve_job_def("p_sync")
            assert job.execute_in_process(instance=instance, raise_on_error=False).success == (name != "fail")
            key = dg.AssetCheckKey(dg.AssetKey(["p", "t"]), "validation")
            records = instance.event_log_storage.get_asset_check_execution_history(key, 9)
        (check,) = [record.evaluation for record in records if hasattr(record.evaluation, "passed")]
        assert (check.passed, check.severity.value) == (False, severity)
        assert check.description.count("validation: ") == (3 if not strict else 1 if name == "fail" else 2)
    assert workspace.duck("SELECT id FROM t ORDER BY id") == [(1,), (3,)]


def test_a_reject_is_stored_masked_once_and_replays_without_a_second_mask(workspace, source, store):
    def configure(*steps):
        lower = {"type": "lowercase", "options": {"field": "email"}}
        connector = {**TABLE, "transform": [*steps, *TO_NUMBER, lower], "masking": HASH_EMAIL}
        workspace.pipeline(connector, store.target, cdc={"tracking_column": "at"}, **policy("quarantine"))

    configure()
    for _ in range(2):
        workspace.sync()
    (reject,) = rejects(workspace)
    assert (reject["step"], reject["row"]["n"], reject["row"]["email"]) == ("step 1 (cast)", "abc", hashed("b@x"))
    assert workspace.cli("rejects", "replay").status == 1 and rejects(workspace) == [reject]

    source.sql("DROP TABLE t")
    configure({"type": "replace", "options": {"field": "n", "search": "abc", "replace": "2"}})
    assert workspace.cli("rejects", "replay", "--json").asset["loaded_count"] == 1
    assert store.rows("id, n, email")[:2] == [(1, 1, hashed("a@x")), (2, 2, hashed("b@x"))]
    assert rejects(workspace) == []


def test_a_masked_value_that_broke_a_rule_replays_only_once_the_rule_changes(workspace):
    def configure(pattern):
        validation = {"schema": {"email": {"pattern": pattern}}}
        workspace.pipeline({**TABLE, "validation": validation, "masking": HASH_EMAIL}, **policy("quarantine"))

    configure("[a-z]@x")
    workspace.sync()
    assert workspace.cli("rejects", "replay").status == 1
    configure(".@x")
    assert workspace.cli("rejects", "replay").status == 0
    assert workspace.duck("SELECT email FROM t WHERE id = 2") == [(hashed("B@x"),)]


@pytest.mark.parametrize("change", ["UPDATE t SET n = '22', at = now() WHERE id = 2", "DELETE FROM t WHERE id = 2"])
def test_a_reject_goes_when_the_source_has_moved_on(workspace, source, store, change):
    cdc = {"tracking_column": "at", "include_deletes": True}
    workspace.pipeline({**TABLE, "transform": TO_NUMBER}, store.target, cdc=cdc, **policy("quarantine"))
    workspace.sync()
    source.sql(f"{change}; UPDATE t SET n = 'bad now', at = now() WHERE id = 1")
    workspace.sync()
    assert [reject["row"]["id"] for reject in rejects(workspace)] == ["1"]
    # A row that turned bad keeps its last good version.
    assert store.rows("id, n")[:2] == [(1, 1), (2, 22) if "UPDATE" in change else (3, 3)]


@pytest.mark.parametrize("mode", ["replace", "upsert", "append"])
@pytest.mark.parametrize("database", ["postgresql", "duckdb"])
def test_a_row_that_the_target_refuses_costs_only_itself(workspace, source, target, database, mode):
    sql, place = (target.sql, postgres("target")) if database == "postgresql" else (workspace.duck, duck())
    sql("CREATE TABLE t (id int PRIMARY KEY CHECK (id <> 500), n smallint, email text NOT NULL UNIQUE)")
    source.sql("""INSERT INTO t SELECT n, n, n FROM generate_series(5, 999) n;
        UPDATE t SET email = 'a@x' WHERE id = 700; UPDATE t SET n = '70000' WHERE id = 900""")
    connector = {**TABLE, "fields": ["id", "n", "email"], "sort": [{"field": "id"}], "masking": HASH_EMAIL}
    workspace.pipeline(connector, {**place, "mode": mode}, **policy("quarantine"))
    assert workspace.run().asset["error_count"] == 5
    bad = {2, 4, 500, 700, 900}
    assert {int(reject["row"]["id"]) for reject in rejects(workspace)} == bad
    assert sql("SELECT id FROM t ORDER BY id") == [(n,) for n in range(1, 1000) if n not in bad]

    sql("DELETE FROM t WHERE id = 1")
    assert workspace.cli("rejects", "replay", "--json").asset == {"key": "p/t", "loaded_count": 1, "error_count": 4}
    assert sql("SELECT n, email FROM t WHERE id = 700") == [(700, hashed("a@x"))]
    assert {int(reject["row"]["id"]) for reject in rejects(workspace)} == bad - {700}


def test_nul_and_a_missing_key_are_bad_rows(workspace, target):
    pq.write_table(pa.table({"id": [1, 2, None, 4], "note": ["a", "a\0b", "c", "d"]}), workspace / "t.parquet")
    workspace.pipeline(file("t.parquet"), {**postgres("target"), "upsert": {"keys": ["id"]}}, **policy("quarantine"))
    workspace.run()
    assert target.sql("SELECT * FROM t ORDER BY id") == [(1, "a"), (4, "d")]
    assert sorted(reject["row"]["note"] for reject in rejects(workspace)) == ["a\0b", "c"]


def test_a_ragged_line_is_a_bad_row_until_its_file_is_mended(workspace):
    (workspace / "t.csv").write_text("a,b\n1,2\n1,2,3\n4,5\n")
    workspace.pipeline(file("t.csv"), cdc={}, **policy("quarantine"))
    assert workspace.run().asset["error_count"] == 1
    (reject,) = rejects(workspace)
    assert (reject["row"]["line"], reject["row"]["text"].strip()) == (3, "1,2,3")
    (workspace / "t.csv").write_text("a,b\n1,2\n1,23\n4,5\n")
    workspace.run()
    assert (workspace.duck("SELECT a, b FROM t ORDER BY b"), rejects(workspace)) == ([(1, 2), (4, 5), (1, 23)], [])


def test_a_dry_run_shows_all_and_writes_nothing(workspace, store):
    workspace.pipeline(
        {**TABLE, "transform": TO_NUMBER, "masking": HASH_EMAIL}, store.target, cdc={"tracking_column": "at"}
    )
    outcome = workspace.cli("run", "--dry-run", "--json")
    asset, preview = outcome.asset, outcome.asset["dry_run"]
    assert (outcome.status, asset["extracted_count"], asset["loaded_count"], asset["error_count"]) == (1, 4, 3, 1)
    assert (preview["before"][0]["email"], preview["after"][0]["email"]) == ("***", hashed("a@x"))
    assert 'column "n"' in preview["errors"][0]
    assert not hasattr(store, "sql") or 'PRIMARY KEY ("id")' in preview["ddl"][0]
    assert "Would read" in workspace.cli("run", "--dry-run").stdout
    assert {path.name for path in workspace.folder.iterdir()} == {"openetl.yaml", "vault.json"}
    assert not store.exists()


def test_a_dry_run_from_the_launchpad(workspace):
    workspace.pipeline(TABLE)
    config = {"resources": {"p_options": {"config": {"dry_run": True}}}}
    result = build_definitions(workspace.config).resolve_job_def("p_sync").execute_in_process(config)
    (event,) = result.get_asset_observation_events()
    assert event.asset_observation_data.asset_observation.metadata["loaded_count"].value == 4
    assert not result.get_asset_materialization_events() and not (workspace / "warehouse.duckdb").exists()


def test_a_replay_neither_puts_an_older_version_back_nor_appends_a_row_twice(workspace):
    versions = duck(path="in.duckdb", table="t")
    workspace.duck("CREATE TABLE t AS FROM (VALUES (1, -5, 1), (1, 7, 2)) AS v (id, v, u)", file="in.duckdb")
    workspace.duck("CREATE TABLE log (id int, v int CHECK (v > 0), u int)")

    def configure(least):
        common = {"cdc": {"tracking_column": "u"}, **policy("quarantine")}
        checked = {**versions, "validation": {"schema": {"v": {"min": least}}}}
        workspace.pipelines(
            {"id": "merged", "source": checked, "target": {"upsert": {"keys": ["id"]}}, **common},
            {"id": "logged", "source": versions, "target": duck(table="log"), **common},
        )

    configure(0)
    workspace.run()
    configure(-9)
    workspace.duck("CREATE OR REPLACE TABLE log AS FROM log")
    workspace.run("logged")
    assert workspace.cli("rejects", "replay").status == 0
    assert workspace.duck("SELECT v FROM t") == [(7,)]
    assert workspace.duck("SELECT v FROM log ORDER BY v") == [(-5,), (7,)]
