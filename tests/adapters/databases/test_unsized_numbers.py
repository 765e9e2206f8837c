"""A `numeric` with no precision is a decimal in DuckDB and Parquet for as long as its values fit one."""

from decimal import Decimal

import pytest

from tests.support import targets as support
from tests.support.targets import stored_rows, targets
from tests.support.workspace import postgres

place = support.place
TABLE = postgres("source", table="t")
CURSOR = {"tracking_column": "stamp", "include_deletes": True, "lookback": 0}
LONG = "1" * 30 + "." + "2" * 30


def held(workspace, name="price"):
    return sorted((row[name] for row in stored_rows(workspace) if not row.get("_openetl_valid_to")), key=str)


def agrees(workspace):
    report = workspace.cli("verify", "--json")
    return report.status == 0 and report.asset["equal_count"] == len(held(workspace, "stamp"))


@pytest.mark.parametrize(("place", "misfit"), [("duckdb", "NaN"), ("parquet", LONG)], indirect=["place"])
def test_the_column_widens_with_its_values(workspace, source, place, misfit):
    source.sql("CREATE TABLE t (id int PRIMARY KEY, price numeric, stamp serial); INSERT INTO t VALUES (1, 19.99)")
    workspace.pipeline(TABLE, place, cdc=CURSOR)
    workspace.sync()
    assert held(workspace) == [Decimal("19.99")]
    source.sql("INSERT INTO t VALUES (2, 5), (3, NULL)")
    assert not workspace.sync().outcome.changes
    source.sql("INSERT INTO t VALUES (4, -0.0001)")
    workspace.sync()
    assert held(workspace) == [Decimal("-0.0001"), Decimal("19.99"), Decimal(5), None] and agrees(workspace)
    source.sql(f"INSERT INTO t VALUES (5, '{misfit}')")
    assert workspace.sync().metrics.extracted_count <= 2
    source.sql("INSERT INTO t VALUES (6, 7.5)")
    workspace.sync()
    assert set(held(workspace)) == {"-0.0001", "19.9900", "5.0000", None, misfit, "7.5"} and agrees(workspace)


@pytest.mark.parametrize(
    ("place", "mode"), [("parquet", "upsert"), ("duckdb", "history"), ("duckdb", "append")], indirect=["place"]
)
def test_a_key_still_finds_its_row_after_it_has_become_text(workspace, source, place, mode):
    source.sql("CREATE TABLE t (price numeric PRIMARY KEY, stamp serial); INSERT INTO t VALUES (1.25), (5), (7)")
    cdc = {"tracking_column": "stamp"} if mode == "append" else CURSOR
    workspace.pipeline(TABLE, {**place, "mode": mode}, cdc=cdc)
    workspace.sync()
    assert held(workspace) == [Decimal("1.25"), 5, 7]
    source.sql(f"INSERT INTO t VALUES ({LONG})")
    assert workspace.sync().metrics.loaded_count == 1
    if mode != "append":
        source.sql("UPDATE t SET stamp = DEFAULT WHERE price = 5; DELETE FROM t WHERE price = 7")
    workspace.sync()
    expected = [Decimal("1.25"), 5, *[7] * (mode == "append"), Decimal(LONG)]
    assert sorted(map(Decimal, held(workspace))) == expected and agrees(workspace)


@targets("duckdb", "parquet")
def test_a_resumable_replace_gives_a_column_that_can_be_summed(workspace, source, place):
    source.sql("CREATE TABLE t AS SELECT n * 0.01 AS price FROM generate_series(1, 3000) n; ANALYZE t")
    workspace.pipeline(TABLE, place, checkpoint={"every": 1000}, schema_changes="freeze")
    for _ in range(2):
        workspace.sync()
        assert sum(held(workspace)) == Decimal("45015.00")
    assert workspace.sync(dry_run=True).preview


def test_a_replayed_row_widens_the_column(workspace, source, place):
    source.sql("CREATE TABLE t (id int PRIMARY KEY, price numeric); INSERT INTO t VALUES (1, 1.5), (2, 0.125)")
    rules = {"validation": {"schema": {"id": {"max": 1}}}}
    workspace.pipeline(TABLE | rules, place, error_handling={"on_error": "quarantine"})
    workspace.sync()
    workspace.pipeline(TABLE, place, error_handling={"on_error": "quarantine"})
    assert workspace.cli("rejects", "replay").status == 0
    assert held(workspace) == [Decimal("0.125"), Decimal("1.5")]


def test_a_tracking_column_that_is_held_as_text_is_compared_as_a_number(workspace, source, place):
    source.sql("CREATE TABLE t (stamp numeric); INSERT INTO t VALUES (8), (9)")
    workspace.duck("CREATE TABLE t (stamp VARCHAR)")
    workspace.pipeline(TABLE, {**place, "mode": "append"}, cdc={"tracking_column": "stamp", "lookback": 5})
    workspace.sync()
    source.sql("INSERT INTO t VALUES (10)")
    for _ in range(2):
        workspace.sync()
    assert held(workspace, "stamp") == ["10", "8", "9"]
