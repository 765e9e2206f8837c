import datetime as dt

import dagster as dg
import pyarrow as pa
import pytest

from openetl_dagster import build_definitions
from tests.support.stores import ParquetStore
from tests.support.workspace import duck, file, postgres

TABLE = postgres("source", table="t")
TODAY = dt.datetime.now(dt.UTC).date()


def day(ago):
    return str(TODAY - dt.timedelta(days=ago))


DAILY = {"every": "daily", "start": day(5), "column": "at"}


@pytest.fixture(autouse=True)
def table(source):
    source.sql(f"""CREATE TABLE t (id int PRIMARY KEY, at timestamptz, v text DEFAULT 'old');
        INSERT INTO t VALUES (1, '2001-01-01'), (2, NULL), (3, '{day(3)}'), (4, '{day(3)} 23:59:59.999999'),
        (5, '{day(2)}'), (6, '{day(1)} 12:00')""")


@pytest.mark.parametrize("mode", ["replace", "append", "upsert"])
def test_a_partition_run_replaces_only_its_own_window(workspace, source, store, mode):
    workspace.pipeline(TABLE, {**store.target, "mode": mode}, partitions=DAILY)
    workspace.run("--from", day(3), "--to", day(0))
    assert store.rows("id") == [(3,), (4,), (5,), (6,)]
    source.sql("UPDATE t SET v = 'new'; DELETE FROM t WHERE id IN (4, 5)")
    for key in (day(3), day(5), day(3)):
        workspace.run("--partition", key)
    assert store.rows("id, v") == [(1, "new"), (2, "new"), (3, "new"), (5, "old"), (6, "old")]


def test_a_backfill_never_moves_the_watermark(workspace, source, store):
    workspace.pipeline(TABLE, store.target, partitions=DAILY, cdc={"tracking_column": "at"})
    workspace.run("--partition", day(1))
    assert workspace.cli("state", "show", "--json").asset["watermark"] is None
    workspace.sync()
    source.sql("UPDATE t SET v = 'unseen' WHERE id = 3")
    workspace.run("--partition", day(3))
    assert store.rows() == source.sql("SELECT * FROM t ORDER BY id")


def test_the_partition_bar_shows_what_a_sync_covered(workspace, monkeypatch):
    monkeypatch.delenv("DAGSTER_HOME")
    workspace.pipeline(TABLE, partitions=DAILY, cdc={"tracking_column": "at"})
    workspace.run()
    workspace.run()
    with dg.DagsterInstance.from_config(str(workspace / ".openetl/dagster")) as instance:
        records = instance.fetch_materializations(dg.AssetKey(["p", "t"]), 100, ascending=True).records
    marked = [record.partition_key for record in records]
    assert (sorted(marked[:6]), sorted(marked[6:])) == ([day(n) for n in range(5, -1, -1)], [day(1), day(0)])


@pytest.mark.parametrize(
    ("every", "key", "inside", "outside", "folder"),
    [
        # Clocks go back, so this day has 25 hours.
        ("daily", "2026-10-25", "2026-10-25 22:59Z", "2026-10-25 23:00Z", "at_day=2026-10-25"),
        ("hourly", "2026-10-01-12:00", "2026-10-01 10:30Z", "2026-10-01 11:00Z", "at_hour=2026-10-01-12"),
        ("weekly", "2026-10-11", "2026-10-10 22:00Z", "2026-10-10 21:59Z", "at_week=2026-10-11"),
        ("monthly", "2026-11-01", "2026-10-31 23:00Z", "2026-11-30 23:00Z", "at_month=2026-11-01"),
    ],
)
def test_windows_and_folders_follow_the_time_zone(workspace, source, every, key, inside, outside, folder):
    source.sql(f"DELETE FROM t; INSERT INTO t VALUES (1, '{inside}'), (2, '{outside}')")
    store = ParquetStore(workspace, None)
    partitions = {"every": every, "start": "2026-10-01", "timezone": "Europe/Oslo", "column": "at"}
    workspace.pipeline(TABLE, store.target, partitions=partitions)
    workspace.run("--partition", key)
    assert store.rows("id") == [(1,)]
    assert [path.parent.name for path in store.files()] == [folder]


def test_a_file_target_rewrites_only_the_windows_that_change(workspace, source):
    store = ParquetStore(workspace, None)
    workspace.pipeline(TABLE, store.target, partitions=DAILY, cdc={"tracking_column": "at"})
    workspace.sync()
    theirs = workspace / "out/t/at_day=1999-01-01/data.parquet"
    theirs.parent.mkdir()
    theirs.write_text("mine")
    store.files = lambda: [path for path in ParquetStore.files(store) if path != theirs]
    before = {path.parent.name: path.stat().st_ino for path in store.files()}
    source.sql("UPDATE t SET at = now() WHERE id = 5")
    workspace.sync()
    after = {path.parent.name: path.stat().st_ino for path in store.files()}
    assert before.keys() - after.keys() == {f"at_day={day(2)}"}
    assert before[f"at_day={day(3)}"] == after[f"at_day={day(3)}"]
    assert store.rows() == source.sql("SELECT * FROM t ORDER BY id")
    hive = f"SELECT id FROM '{workspace.folder}/out/t/*=2*/*.parquet' WHERE at_day = '{day(0)}'"
    assert workspace.duck(hive) == [(5,)]

    store.files()[0].unlink()
    workspace.sync()
    workspace.pipeline(TABLE, store.target, partitions={**DAILY, "every": "monthly"}, cdc={"tracking_column": "at"})
    workspace.sync()
    assert store.rows() == source.sql("SELECT * FROM t ORDER BY id")
    assert all(path.parent.name.startswith("at_month=") for path in store.files())
    assert theirs.read_text() == "mine"


def test_a_partitioned_downstream_asset_gets_its_window(workspace, store):
    workspace.pipeline(TABLE, store.target, partitions=DAILY)
    workspace.sync()
    definitions, seen = build_definitions(workspace.config), []
    upstream = definitions.resolve_assets_def(["p", "t"])

    @dg.asset(ins={"t": dg.AssetIn(["p", "t"])}, partitions_def=upstream.partitions_def)
    def daily(t: pa.Table) -> None:
        seen.extend(sorted(t["id"].to_pylist()))

    dg.materialize([upstream, daily], partition_key=day(3))
    assert seen == [3, 4]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--partition", day(-2)], "has no partition"),
        (["--partition", "yesterday"], "has no partition"),
        (["--from", day(1), "--to", day(2)], "is after"),
        (["--from", day(1)], "--from with --to"),
    ],
)
def test_a_wrong_key_is_bad_usage(workspace, arguments, words):
    workspace.pipeline(TABLE, partitions=DAILY)
    assert words in workspace.fail(*arguments, status=2)


def test_a_backfill_of_a_source_without_columns_empties_only_its_window(workspace):
    (workspace / "in.jsonl").write_text("".join(f'{{"id": {ago}, "at": "{day(ago)}"}}\n' for ago in (2, 3)))
    workspace.pipeline(file("in.jsonl", types={"at": "date"}), duck(table="t"), partitions=DAILY)
    workspace.run("--from", day(3), "--to", day(0))
    (workspace / "in.jsonl").write_text("")
    workspace.run("--partition", day(3))
    assert workspace.duck("SELECT id FROM t") == [(2,)]
