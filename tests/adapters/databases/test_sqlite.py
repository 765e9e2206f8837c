"""What is particular to SQLite. The contract suite has the rest."""

import json
import random
import re
import shutil
import sqlite3
from contextlib import closing
from datetime import UTC, date, datetime, time
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from openetl_dagster.adapters.databases.sqlite import inference, types, values
from openetl_dagster.runtime.observer import Observer
from openetl_dagster.types.errors import AdapterError
from tests.support.workspace import ROOT, file

NOON = datetime(2026, 3, 1, 12)


def sqlite(path="shop.db", **config):
    return {"adapter_id": "sqlite", "config": {"path": path, **config}}


@pytest.fixture
def sql(workspace):
    def run(statements, path="shop.db"):
        with closing(sqlite3.connect(workspace / path, isolation_level=None)) as connection:
            return [connection.execute(statement).fetchall() for statement in statements.split("; ")][-1]

    return run


def fetch(workspace, source, **keys):
    workspace.pipeline({**source, **keys}, file("out.parquet"))
    workspace.sync()
    return pq.read_table(workspace / "out.parquet").to_pydict()


def put(workspace, columns, target=None, **keys):
    pq.write_table(pa.table(columns), workspace / "in.parquet")
    workspace.pipeline(file("in.parquet"), {**sqlite(table="t"), **(target or {})}, **keys)
    return workspace.sync()


@pytest.mark.parametrize(
    "declared, stored, expected",
    [
        ("INTEGER", "1), ('A17'", ["1", "A17"]),
        ("INTEGER", "1), (2.5", [1.0, 2.5]),
        ("", f"{2**53 + 1}), (0.1", [Decimal(f"{2**53 + 1}.0"), Decimal("0.1")]),
        ("TEXT", "'a'), (X'00ff'", ["a", "\\x00ff"]),
        ("TEXT", "'1990-01-02'), ('007'", ["1990-01-02", "007"]),
        ("BOOLEAN", "1), (0", [True, False]),
        ("BOOLEAN", "1), (2", [1, 2]),
        ("NUMERIC(10,2)", "0.1), (3", [Decimal("0.10"), Decimal("3.00")]),
        ("NUMERIC(10,2)", "0.125), (3", [0.125, 3.0]),
        ("DATE", "'2026-03-01'), (NULL", [date(2026, 3, 1), None]),
        ("DATE", "'2026-03-01'), ('2026-03-01T12:00'", [datetime(2026, 3, 1), NOON]),
        ("DATE", "'2026-03-01'), ('2026-02-31'", ["2026-03-01", "2026-02-31"]),
        ("DATETIME", "'2026-03-01T12:00:00Z'), ('2026-03-01 14:00:00+02:00'", [NOON.replace(tzinfo=UTC)] * 2),
        ("DATETIME", "'2026-03-01T12:00Z'), ('2026-03-01 12:00'", ["2026-03-01T12:00Z", "2026-03-01 12:00"]),
        ("DATETIME", "1772366400", [1772366400]),
        ("TIME", "'09:30'), ('09:30:01.5'", [time(9, 30), time(9, 30, 1, 500000)]),
        ("JSON", "'[1]'), ('5'", ["[1]", "5"]),
    ],
)
def test_a_type_comes_from_all_values(workspace, sql, declared, stored, expected):
    sql(f"CREATE TABLE t (v {declared}); INSERT INTO t VALUES ({stored})")
    workspace.pipeline(sqlite(table="t"), sqlite(table="copy"))
    workspace.sync()
    for source in (sqlite(table="t"), sqlite(custom_query="SELECT v FROM t"), sqlite(table="copy")):
        assert repr(fetch(workspace, source)["v"]).replace("zoneinfo.ZoneInfo(key='UTC')", repr(UTC)) == repr(expected)


@pytest.mark.parametrize(
    "declared, usual",
    [
        ("DECIMAL_TEXT(5,2)", ["123.45", "-10.00", "0.50"]),
        ("DECIMAL_TEXT(20,0)", ["0", "-7", str(2**63 - 1)]),
        ("NUMERIC(5,2)", [999.99, -0.07, 1.005, 0.1 + 0.2, 1000.0, 999, -1000, 1e300]),
        ("NUMERIC(30,10)", [99999.0000000001, 123456.0000000001, 2**53 + 1, 12]),
        ("DATE", ["2024-02-29", "1900-02-28", "1000-12-31", "0300-02-28"]),
        ("DATETIME", ["2024-02-29 23:59:59", "2026-01-30T20:00:00.123456+00:00", "9999-12-31 00:00:00.100Z"]),
        ("UUID COLLATE NOCASE", ["123e4567-e89b-12d3-a456-426614174000"]),
    ],
)
def test_the_quick_tests_of_values_agree_with_python(monkeypatch, declared, usual):
    chance, field, stored = random.Random(1), types.declared_field("v", declared.split()[0]), list(usual)
    for text in chance.choices(list(map(str, usual)), k=1500):
        start = chance.randrange(len(text) + 1)
        stored.append(text[:start] + chance.choice([*"0123469-+.:TZAe \0", ""]) + text[start + chance.randrange(2) :])
    with closing(sqlite3.connect(":memory:")) as database:
        values.register(database)
        database.execute(f"CREATE TABLE t (v {declared})")
        database.executemany("INSERT INTO t VALUES (?)", zip([*stored, str(usual[0]).encode(), None]))
        quick = inference.kind_of("v", field)
        monkeypatch.setattr(inference, "usual_spellings", lambda *_: {})
        assert database.execute(f"SELECT v FROM t WHERE {quick} <> {inference.kind_of('v', field)}").fetchall() == []
        database.create_function("openetl_meaning", -1, lambda *_: "slow")
        assert "slow" not in database.execute(f"SELECT {quick} FROM t LIMIT 1").fetchone()[0]


def test_sparse_rows_keep_their_order_and_their_nulls(workspace, sql):
    chance = random.Random(1)
    makers = [chance.random, lambda: chance.random() < 0.5, lambda: chance.randbytes(2), lambda: str(chance.random())]
    columns = {
        f"c{n}": [make() if chance.random() < 0.3 else None for _ in range(2500)] for n, make in enumerate(makers)
    }
    put(workspace, columns)
    assert sql("SELECT * FROM t") == list(zip(*columns.values(), strict=True))
    assert fetch(workspace, sqlite(table="t")) == columns


@pytest.mark.parametrize(
    "field, operator, value, ids",
    [
        ("at", ">", "2026-03-01T10:30:00", [2]),
        ("at", "=", "2026-03-01T10:00:00", [1]),
        ("price", ">", 9.5, [2]),
        ("name", "=", "é*", []),
        ("name", "LIKE", "É*", [1]),
        ("name", "ILIKE", "é_", [1, 2]),
        ("mixed", "=", "5", [1]),
    ],
)
def test_filters_go_by_value_and_not_by_spelling(workspace, sql, field, operator, value, ids):
    sql("CREATE TABLE t (id INT, at DATETIME, price DECIMAL_TEXT(5,2), name TEXT COLLATE NOCASE, mixed)")
    sql(
        "INSERT INTO t VALUES (1, '2026-03-01T12:00+02:00', '9.50', 'É*', 5), (2, '2026-03-01 11:00Z', '10', 'Éx', 'a')"
    )
    filters = [{"field": field, "operator": operator, "value": value}]
    assert fetch(workspace, sqlite(table="t"), filters=filters)["id"] == ids


def test_a_cursor_in_several_spellings_misses_nothing(workspace, sql):
    sql("CREATE TABLE t (id INTEGER PRIMARY KEY, at DATETIME); INSERT INTO t VALUES (1, '2026-03-01T10:00:00')")
    workspace.pipeline(sqlite(table="t"), cdc={"tracking_column": "at", "lookback": 0})
    workspace.sync()
    sql("INSERT INTO t VALUES (2, '2026-03-01 10:00:00.000001')")
    assert workspace.sync().state.progress.watermark == "2026-03-01T10:00:00.000001"
    assert workspace.duck("SELECT id FROM t ORDER BY 1") == [(1,), (2,)]


def test_a_key_that_holds_null_is_no_key(workspace, sql):
    sql("CREATE TABLE t (k TEXT PRIMARY KEY); INSERT INTO t VALUES (NULL), (NULL), ('a')")
    workspace.pipeline(sqlite(table="t"))
    workspace.sync()
    assert workspace.duck("SELECT k FROM t") == [(None,), (None,), ("a",)]


def test_exact_numbers_never_become_real(workspace, sql):
    put(workspace, {"d": [Decimal("0.123456789012345678901234")], "u": pa.array([2**64 - 1], pa.uint64())})
    assert sql("SELECT * FROM t") == [("0.123456789012345678901234", str(2**64 - 1))]


@pytest.mark.parametrize(
    "declared, good, bad",
    [
        ("NUMERIC", Decimal("0.25"), Decimal("0.123456789012345678901234")),
        ("STRING", "x", "007"),
        ("REAL", 1.5, float("nan")),
        ("INT NOT NULL", 1, None),
        ("INT CHECK (v < 5)", 1, 5),
    ],
)
def test_a_value_that_would_be_altered_is_a_bad_row(workspace, sql, declared, good, bad):
    sql(f"CREATE TABLE t (id INTEGER PRIMARY KEY, v {declared})")
    rows, append = {"id": [1, 2], "v": [good, bad]}, {"mode": "append"}
    with pytest.raises(AdapterError, match=r"\bv\b"):
        put(workspace, rows, append)
    assert sql("SELECT * FROM t") == []
    assert put(workspace, rows, append, error_handling={"on_error": "quarantine"}).metrics.error_count == 1
    assert sql("SELECT * FROM t") == [(1, good)]


def test_a_widened_key_still_matches_and_views_and_indexes_survive(workspace, sql):
    upsert = {"upsert": {"keys": ["k"]}}
    put(workspace, {"k": [Decimal("1.5"), Decimal("2.5")], "n": [1, 2]}, upsert)
    sql("CREATE VIEW v AS SELECT * FROM t; CREATE INDEX mine ON t (n)")
    assert put(workspace, {"k": [Decimal("1.500")], "n": [3]}, upsert).state.created
    assert sql("SELECT * FROM v ORDER BY n") == [("2.500", 2), ("1.500", 3)]
    assert sql("SELECT tbl_name FROM sqlite_master WHERE name = 'mine'") == [("t",)]


def test_a_long_load_resumes_unless_the_file_changed(workspace, sql):
    class Dies(Observer):
        def progress(self, rows, expected):
            if rows > 3000:
                raise KeyboardInterrupt

    sql("CREATE TABLE t AS WITH n (id) AS (SELECT 1 UNION SELECT id + 1 FROM n LIMIT 4000) SELECT id FROM n")
    workspace.pipeline(sqlite(table="t"), sqlite("out.db"), checkpoint={"every": 500}, streaming={"chunk_size": 500})
    for change, resumed in [("SELECT 1", 3000), ("UPDATE t SET id = 0 WHERE id = 1", 0)]:
        with pytest.raises(KeyboardInterrupt):
            workspace.sync(Dies())
        sql(change)
        assert workspace.sync().metrics.resumed_count == resumed
        assert sql("SELECT * FROM t ORDER BY 1", "out.db") == sql("SELECT * FROM t ORDER BY 1")


def test_a_file_that_cannot_be_read_is_named(workspace, sql):
    with pytest.raises(AdapterError, match=r"no SQLite file .*shop\.db"):
        fetch(workspace, sqlite(table="t"))
    sql("CREATE TABLE t (v TEXT); INSERT INTO t VALUES (CAST(X'6375746580' AS TEXT))")
    with pytest.raises(AdapterError, match='"v" holds text that is not UTF-8'):
        fetch(workspace, sqlite(table="t"))
    (workspace / "shop.db").write_text("id,name\n" * 99)
    with pytest.raises(AdapterError, match=r"shop\.db: file is not a database"):
        fetch(workspace, sqlite(table="t"))


def test_wildcards_leave_out_sqlites_own_tables(workspace, sql):
    sql("CREATE TABLE a (id INTEGER PRIMARY KEY AUTOINCREMENT); CREATE VIRTUAL TABLE f USING fts5(body)")
    workspace.pipeline(sqlite(tables=["*"]))
    assert len(workspace.run().json["assets"]) == 2
    columns = fetch(workspace, sqlite(table="a"), endpoint_id="table_columns")
    assert columns == {"column_name": ["id"], "data_type": ["INTEGER"]}


def test_chinook_arrives_whole(workspace, sql, samples):
    shutil.copyfile(samples / "chinook/Chinook_Sqlite.sqlite", workspace / "shop.db")
    workspace.pipeline(sqlite(tables=["*"]), sqlite("copy.db"))
    workspace.run()
    for table, count in json.loads((samples / "chinook/row_counts.json").read_text()).items():
        rows = sql(f"SELECT * FROM {table} ORDER BY 1, 2", "copy.db")
        assert len(rows) == count and rows == sql(f"SELECT * FROM {table} ORDER BY 1, 2")
    invoices = fetch(workspace, sqlite(table="Invoice"))
    assert (sum(invoices["Total"]), min(invoices["InvoiceDate"])) == (Decimal("2328.60"), datetime(2021, 1, 1))


def test_the_example_of_the_manual_runs(workspace, sql):
    sql("CREATE TABLE notes (id INTEGER PRIMARY KEY, edited_at DATETIME); INSERT INTO notes VALUES (1, 0)", "app.db")
    (text,) = re.findall(r"(?s)```yaml sqlite\n(.*?)```", (ROOT / "docs/adapters/sqlite.md").read_text())
    workspace.config.write_text(text)
    assert workspace.run().asset["loaded_count"] == 1


@pytest.mark.parametrize("clause", ["REPLACE", "IGNORE"])
@pytest.mark.parametrize("target, id_", [({"mode": "append"}, 3), ({"upsert": {"keys": ["id"]}}, 2)])
def test_a_tables_conflict_clause_drops_no_row(workspace, sql, clause, target, id_):
    sql(f"CREATE TABLE t (id INT, e TEXT UNIQUE ON CONFLICT {clause}); INSERT INTO t VALUES (1, 'a'), (2, 'b')")
    with pytest.raises(AdapterError, match="UNIQUE"):
        put(workspace, {"id": [id_], "e": ["a"]}, target)
    assert sql("SELECT * FROM t ORDER BY 1") == [(1, "a"), (2, "b")]


@pytest.mark.parametrize("key", [["at"], ["id", "at"]])
@pytest.mark.parametrize("spelled", ["2026-03-01T12:00:00", "2026-03-01 12:00:00.000000"])
def test_a_time_key_matches_in_any_spelling(workspace, sql, key, spelled):
    sql(f"CREATE TABLE t (id TEXT, at DATETIME, v, PRIMARY KEY ({', '.join(key)}))")
    sql(f"INSERT INTO t VALUES ('a', '{spelled}', 1)")
    put(workspace, {"id": ["a", "a"], "at": [NOON, datetime(2027, 1, 1)], "v": [2, 3]}, {"upsert": {"keys": key}})
    assert sql("SELECT at, v FROM t ORDER BY v") == [(spelled, 2), ("2027-01-01 00:00:00", 3)]


def test_a_generated_column_is_left_to_the_table(workspace, sql):
    sql("CREATE TABLE t (id INT PRIMARY KEY, v INT, twice INT AS (2 * v)); INSERT INTO t VALUES (1, 1)")
    put(workspace, {"id": [1, 2], "v": [3, 4], "twice": [6, 8]}, {"upsert": {"keys": ["id"]}})
    assert sql("SELECT * FROM t ORDER BY 1") == [(1, 3, 6), (2, 4, 8)]


def test_a_strict_table_gains_columns(workspace, sql):
    sql("CREATE TABLE t (id INTEGER) STRICT")
    for id_ in (1, 2):
        columns = {"id": [id_], "d": [NOON.date()], "b": [True], "n": [7], "m": [Decimal("1.50")]}
        put(workspace, columns, {"mode": "append"})
    assert sql("SELECT * FROM t") == [(id_, "2026-03-01", 1, 7, "1.50") for id_ in (1, 2)]


def test_a_bad_row_among_time_keys_costs_only_itself(workspace, sql):
    sql("CREATE TABLE t (at DATETIME PRIMARY KEY, v CHECK (v > 0)); INSERT INTO t VALUES ('2026-03-01T12:00', 1)")
    columns = {"at": [NOON, datetime(2027, 1, 1)], "v": [2, 0]}
    put(workspace, columns, {"upsert": {"keys": ["at"]}}, error_handling={"on_error": "skip_row"})
    assert sql("SELECT * FROM t") == [("2026-03-01T12:00", 2)]
    assert sql("SELECT name FROM sqlite_master WHERE sql LIKE '%openetl_instant%'") == []
