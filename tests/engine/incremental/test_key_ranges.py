"""`include_deletes` compares ranges of keys, and finds what comparing every key would."""

import random

import pytest

from openetl_dagster.core.staging.local import LocalStage
from openetl_dagster.engine.load import key_comparison
from openetl_dagster.sql import key_ranges
from openetl_dagster.sql.stage import SqlStage
from tests.support.mysql import mysql
from tests.support.targets import place, stored_rows, targets  # noqa: F401
from tests.support.workspace import postgres

CDC = {"tracking_column": "at", "include_deletes": True, "lookback": 0}
# Columns, with their values for the number n.
INTEGERS = {
    "a bigint": "CASE n WHEN 0 THEN -9223372036854775808 WHEN 1 THEN 9223372036854775807 ELSE n / 3 - 100 END",
    "b smallint": "n % 3 - 1",
}
OTHERS = {
    "a uuid": "md5((n / 2)::text)::uuid",
    "b text": "CASE n % 2 WHEN 0 THEN 'É''' ELSE 'é'' ' END",
    "c timestamptz": "TIMESTAMPTZ '2020-01-01 00:00:00.5+02' + n * INTERVAL '1 hour'",
}


@pytest.fixture(autouse=True)
def listed(monkeypatch):
    """Makes a few hundred rows a large table. Gives how many keys each look at the source has fetched."""
    counts, fetch = [], key_ranges._listed

    def counting(*arguments):
        counts.append(len((rows := fetch(*arguments))[0]))
        return rows

    monkeypatch.setattr(key_ranges, "_listed", counting)
    monkeypatch.setattr(key_ranges, "_FEW_KEYS", 10)
    monkeypatch.setattr(key_ranges, "_MOST_LISTED_KEYS", 120)
    monkeypatch.setattr(key_ranges, "_ROUNDS", ((8, 31), (2, 101), (1, 103)))
    return counts


@pytest.fixture
def only_ranges(monkeypatch):
    monkeypatch.delattr(key_comparison, "_compare_keys")


def follow_changes(workspace, source, target, key, listed):
    names, rng = ", ".join(column.split()[0] for column in key), random.Random(7)
    source.sql(f"CREATE TABLE t ({', '.join(key)}, n int, at int, PRIMARY KEY ({names}))")
    workspace.pipeline(postgres("source", table="t"), target, cdc=CDC)
    present = set()

    def change(deleted, added, at="n"):
        rows = f"SELECT {', '.join(key.values())}, n, {at} FROM unnest(ARRAY{list(added)}::int[]) AS n"
        source.sql(f"DELETE FROM t WHERE n = ANY(ARRAY{list(deleted)}::int[]); INSERT INTO t {rows}")
        present.difference_update(deleted)
        present.update(added)
        metrics = workspace.sync().metrics
        assert sorted(row["n"] for row in stored_rows(workspace)) == sorted(present)
        assert metrics.deleted_count == len(deleted)

    # These keys have the same count, sum and sum of squares as those that then take their place under an old stamp.
    before, after = [303, 315, 318], [306, 309, 321]
    change([], [n for n in range(900) if n not in after])
    change(before, after)
    change([0, 1, *rng.sample(sorted(present)[2:-1], 4)], [900, 901])
    assert 0 < max(listed) <= 120


@targets("postgresql", "duckdb", "mysql", "parquet", "sqlite")
def test_integer_keys_in_any_target(workspace, source, place, listed, only_ranges, request):  # noqa: F811
    if place["adapter_id"] == "mysql":
        workspace.vault(source=source, mysql=request.getfixturevalue("mysql_database"))
    follow_changes(workspace, source, place, INTEGERS, listed)


def test_other_keys_between_servers_in_different_zones(workspace, source, target, listed, only_ranges):
    target.sql(f"ALTER DATABASE {target.name} SET TimeZone = 'Asia/Tokyo'")
    follow_changes(workspace, source, postgres("target", table="t"), OTHERS, listed)


@targets("duckdb", "parquet")
def test_other_keys_in_another_kind_of_store_are_deleted_by_name(workspace, source, place, monkeypatch):  # noqa: F811
    rows = "SELECT md5((n / 2)::text)::uuid AS a, repeat(' ', n % 2) AS b, n AS at FROM generate_series(1, 20) n"
    source.sql(f"CREATE TABLE t AS {rows}; ALTER TABLE t ADD PRIMARY KEY (a, b)")
    workspace.pipeline(postgres("source", table="t"), place, cdc=CDC)
    workspace.sync()
    source.sql("DELETE FROM t WHERE at IN (4, 7)")
    for stage in (SqlStage, LocalStage):
        monkeypatch.setattr(stage, "keep_only", None)
    assert workspace.sync().metrics.deleted_count == 2
    assert {row["at"] for row in stored_rows(workspace)} == set(range(1, 21)) - {4, 7}


@pytest.mark.xdist_group("mysql")
@targets("duckdb")
def test_unsigned_keys_beside_negative_ones(workspace, mysql_database, place, only_ranges):  # noqa: F811
    rows = ", ".join(f"({2**64 - 1 - n}, {2**32 - 1 - n}, {-n}, {n})" for n in range(100))
    columns = "a bigint unsigned, b int unsigned, c tinyint, at int, PRIMARY KEY (a, b, c)"
    mysql_database.sql(f"CREATE TABLE t ({columns}); INSERT INTO t VALUES {rows}")
    workspace.pipeline(mysql(table="t"), place, cdc=CDC)
    workspace.sync()
    mysql_database.sql("DELETE FROM t WHERE at IN (0, 50)")
    assert workspace.sync().metrics.deleted_count == 2
    assert {row["at"] for row in stored_rows(workspace)} == set(range(100)) - {0, 50}


@pytest.mark.parametrize(
    "statement", ["INSERT INTO t VALUES (NULL, 1)", "INSERT INTO t VALUES (5e12, 1)", "UPDATE t SET id = id + 1000"]
)
def test_what_ranges_cannot_name_is_still_deleted(workspace, source, target, statement):
    source.sql("CREATE TABLE t (id int PRIMARY KEY, at int); INSERT INTO t SELECT n, n FROM generate_series(1, 300) n")
    target.sql("CREATE TABLE t (id bigint, at int)")
    workspace.pipeline(postgres("source", table="t"), postgres("target", table="t") | {"mode": "upsert"}, cdc=CDC)
    workspace.sync()
    target.sql(statement)
    workspace.sync()
    assert target.sql("SELECT id FROM t ORDER BY 1") == source.sql("SELECT id FROM t ORDER BY 1")


def test_rows_that_no_sync_reads_are_not_taken_for_deleted(workspace, source, target, only_ranges):
    source.sql("CREATE TABLE t (id int PRIMARY KEY, at int); INSERT INTO t SELECT n, n FROM generate_series(1, 300) n")
    workspace.pipeline(postgres("source", table="t"), postgres("target", table="t"), cdc=CDC | {"last_sync": "100"})
    workspace.sync()
    source.sql("UPDATE t SET at = 1 WHERE id = 150; DELETE FROM t WHERE id = 151")
    assert workspace.sync().metrics.deleted_count == 1
    assert target.sql("SELECT count(*), min(id) FROM t") == [(200, 100)]
