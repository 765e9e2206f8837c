from decimal import Decimal

import pytest

from tests.support.workspace import file, postgres

TABLE = postgres("source", table="t")


@pytest.fixture(autouse=True)
def table(source):
    source.sql("""
        CREATE TYPE mood AS ENUM ('ok');
        CREATE TABLE t (id int PRIMARY KEY, price numeric(4,2), code varchar(2), day date, m mood, old text);
        INSERT INTO t VALUES (1, 99.99, 'ab', '2026-01-01', 'ok', 'kept')""")


def test_evolve_adds_and_widens_and_drops_nothing(workspace, source, store):
    workspace.pipeline(TABLE, {**store.target, "mode": "upsert"})
    workspace.sync()
    source.sql("ALTER TYPE mood ADD VALUE 'new'")
    source.sql("""
        DELETE FROM t; ALTER TABLE t ALTER id TYPE bigint, ALTER price TYPE numeric(5,4), ALTER code TYPE varchar(9),
        ALTER day TYPE timestamp, DROP old, ADD extra bool;
        INSERT INTO t VALUES (5000000000, 1.2345, 'abcdefghi', '2026-01-02 12:00', 'new', true)""")
    assert 'column "price" widens' in workspace.run().stderr
    assert store.rows("id, price, code, m, old, extra") == [
        (1, Decimal("99.99"), "ab", "ok", "kept", None),
        (5000000000, Decimal("1.2345"), "abcdefghi", "new", None, True),
    ]
    assert [str(day) for (day,) in store.rows("day")] == ["2026-01-01 00:00:00", "2026-01-02 12:00:00"]
    assert workspace.sync().outcome.changes == ()


@pytest.mark.parametrize("mode", ["replace", "upsert"])
@pytest.mark.parametrize(
    ("change", "words"),
    [("ADD extra int", 'column "extra"'), ("ALTER id TYPE bigint", '"id" widens'), ("DROP old", '"old" is gone')],
)
def test_freeze_stops_and_names_the_change(workspace, source, store, mode, change, words):
    workspace.pipeline(TABLE, {**store.target, "mode": mode}, schema_changes="freeze")
    workspace.sync()
    before = store.rows(), store.columns()
    source.sql(f"UPDATE t SET price = 0; ALTER TABLE t {change}")
    assert words in workspace.fail()
    assert (store.rows(), store.columns()) == before


def test_a_number_that_drifts_into_text_is_named(workspace, store):
    (workspace / "t.csv").write_text("id,n\n1,5\n")
    workspace.pipeline(file("t.csv"), {**store.target, "mode": "append"}, schema_changes="freeze")
    workspace.sync()
    (workspace / "t.csv").write_text("id,n\n2,n/a\n")
    assert 'column "n"' in workspace.fail()
    workspace.pipeline(file("t.csv"), {**store.target, "mode": "append"})
    assert 'column "n"' in workspace.run().stderr
    assert store.rows() == [(1, "5"), (2, "n/a")]
