"""A long load that dies goes on near where it stopped, and still gives what the source holds now."""

import pytest

from openetl_dagster.runtime.observer import Observer
from tests.support.workspace import duck, file, postgres

ROWS = 20000
TABLE = postgres("source", table="t")


class DiedError(BaseException):
    pass


class DiesAt(Observer):
    def __init__(self, rows):
        self.rows = rows

    def progress(self, rows, expected):
        if rows > self.rows:
            raise DiedError


def die(workspace, at=15000):
    with pytest.raises(DiedError):
        workspace.sync(DiesAt(at))


@pytest.fixture(autouse=True)
def table(source):
    source.sql(f"CREATE TABLE t AS SELECT n AS id, md5(n::text) AS v FROM generate_series(1, {ROWS}) n")
    source.sql("ALTER TABLE t ADD PRIMARY KEY (id); ANALYZE t")


def configure(workspace, target, source=TABLE, **checkpoint):
    workspace.pipeline(source, target, checkpoint={"every": 2000, **checkpoint}, streaming={"chunk_size": 1000})


def test_a_replace_resumes_and_shows_all_or_nothing(workspace, source, store):
    configure(workspace, store.target)
    die(workspace)
    assert not store.exists()
    assert workspace.cli("state", "show", "--json").asset["checkpoint_rows"] > 12000
    assert workspace.run().asset["resumed_count"] > 12000
    old = store.rows()
    assert old == source.sql("SELECT * FROM t ORDER BY id")
    assert store.columns() == ["id", "v"]

    source.sql("UPDATE t SET v = 'new'")
    die(workspace)
    assert store.rows() == old
    assert workspace.sync().metrics.resumed_count > 10000
    assert store.rows() == source.sql("SELECT * FROM t ORDER BY id")
    assert workspace.cli("state", "show", "--json").asset["checkpoint_rows"] is None


@pytest.mark.parametrize(
    "change",
    ["UPDATE t SET v = 'x' WHERE id = 7", "DELETE FROM t WHERE id = 7", "VACUUM FULL t", "ALTER TABLE t ADD n int"],
)
def test_parts_that_changed_meanwhile_are_read_again(workspace, source, store, change):
    configure(workspace, store.target)
    die(workspace)
    source.sql(change)
    resumed = workspace.sync().metrics.resumed_count
    assert store.rows() == source.sql("SELECT * FROM t ORDER BY id")
    assert (resumed > 10000) == ("id = 7" in change)


def test_parts_from_before_a_column_was_added_again_are_not_published(workspace, source, target):
    configure(workspace, postgres("target"))
    die(workspace)
    source.sql("ALTER TABLE t DROP v; ALTER TABLE t ADD v text DEFAULT 'new'")
    workspace.sync()
    assert target.sql("SELECT v, count(*) FROM t GROUP BY v") == [("new", ROWS)]


@pytest.mark.parametrize("storage", ["file", "redis", "memory"])
def test_a_checkpoint_outside_the_target_is_only_a_hint(workspace, source, target, redis_url, storage):
    configure(workspace, postgres("target"), storage=storage, url=redis_url)
    die(workspace)
    assert workspace.sync().metrics.resumed_count > 12000
    die(workspace)
    ((stage,),) = target.sql("SELECT tablename FROM pg_tables WHERE tablename LIKE '_openetl_parts%'")
    target.sql(f"DELETE FROM {stage} WHERE id = 1")
    workspace.sync()
    assert target.sql("SELECT * FROM t ORDER BY id") == source.sql("SELECT * FROM t ORDER BY id")


def test_a_checkpoint_store_that_is_down_costs_only_the_resume(workspace):
    configure(workspace, duck(), storage="redis", url="redis://127.0.0.1:1/0", every=10000)
    outcome = workspace.run()
    assert "may not resume" in outcome.stderr and outcome.asset["loaded_count"] == ROWS


@pytest.mark.parametrize("place", [file("t.csv"), duck(path="in.duckdb", table="t")], ids=["csv", "duckdb"])
def test_a_file_resumes_unless_it_has_changed(workspace, source, store, place):
    def export():
        workspace.pipeline(TABLE, place)
        workspace.sync()
        configure(workspace, store.target, place)

    export()
    die(workspace)
    assert workspace.sync().metrics.resumed_count == 14000
    assert store.rows() == source.sql("SELECT * FROM t ORDER BY id")
    die(workspace)
    source.sql("DELETE FROM t WHERE id = 1")
    export()
    assert workspace.sync().metrics.resumed_count == 0
    assert store.rows() == source.sql("SELECT * FROM t ORDER BY id")


def test_state_reset_discards_the_parts(workspace, target):
    configure(workspace, postgres("target"))
    die(workspace)
    workspace.cli("state", "reset")
    assert target.sql("SELECT tablename FROM pg_tables WHERE tablename LIKE '_openetl_parts%'") == []
    assert workspace.sync().metrics.resumed_count == 0
