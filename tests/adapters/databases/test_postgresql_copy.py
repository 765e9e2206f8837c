"""COPY gives and takes exactly the values that the server prints, and leaves its connection usable."""

import random
import time
from contextlib import closing
from decimal import Context, Decimal

import pyarrow as pa
import pytest

from openetl_dagster import AdapterError
from openetl_dagster.adapters.databases.postgresql.copy import CopyOut, copy_out
from openetl_dagster.adapters.databases.postgresql.reader import PostgresReader
from openetl_dagster.adapters.databases.postgresql.reading.decoding import expression, fetch
from openetl_dagster.adapters.databases.postgresql.types import PgType, builtin
from openetl_dagster.adapters.databases.postgresql.writing.writer import PostgresWriter
from openetl_dagster.project.project import Project
from tests.support.proxy import proxy_to
from tests.support.workspace import postgres

NUMBERS = pa.schema({"n": pa.int32(), "filler": pa.string()})
MANY = "SELECT generate_series(1, {}), repeat('x', 10000)"
# For each, the precision and the scale.
DECIMALS = [(1, 0), (1, 1), (4, 4), (9, 3), (15, 2), (16, 0), (18, 5), (19, 1), (38, 0), (38, 18), (39, 7), (76, 76)]


def open_session(workspace, kind=PostgresReader):
    workspace.pipeline(postgres("source", table="t"), postgres("target"))
    project = Project.load(workspace.config)
    ((plan,),) = project.plans.values()
    return closing(kind(plan.source.connection(project.open_vault())))


@pytest.fixture
def session(workspace, source):
    with open_session(workspace) as session:
        session.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        yield session


def read(session, table, batch_size=2**20):
    schema = session.table_schema(table).columns
    select = f"SELECT {', '.join(expression(session, field) for field in schema)} FROM {table} ORDER BY id"
    rows = pa.Table.from_batches(fetch(session, select, schema, batch_size=batch_size), schema)
    rows.validate(full=True)
    return rows


def numbers(batches):
    return [n for batch in batches for n in batch["n"].to_pylist()]


def random_columns(seed, rows):
    chance = random.Random(seed)

    def decimal(precision, scale, most):
        digits = "".join(chance.choices("00019", k=chance.randint(1, min(precision, most))))
        return Decimal(chance.choice("+-") + digits).scaleb(-scale, Context(prec=80))

    def text():
        return "".join(chance.choices('a ,"\\\n\r\té😀', k=chance.choice([0, 1, 5, 40])))

    def sometimes(make):
        return None if chance.random() < 0.3 else make()

    def array(make):
        return lambda: [sometimes(make) for _ in range(chance.choice([0, 1, 2, 3, 3, 3, 12]))]

    makers = [
        *((f"numeric({p},{s})", lambda p=p, s=s, m=m: decimal(p, s, m)) for p, s in DECIMALS for m in (12, 76)),
        *[("text", text)] * 2,
        ("bytea", lambda: chance.randbytes(chance.choice([0, 3, 30]))),
        ("smallint", lambda: chance.randrange(-(2**15), 2**15)),
        ("bigint", lambda: chance.randrange(-(2**63), 2**63)),
        ("double precision", lambda: chance.uniform(-1, 1) * 10.0 ** chance.randint(-300, 300)),
        ("boolean", lambda: chance.random() < 0.5),
        *([("text[]", array(text)), ("numeric(9,3)[]", array(lambda: decimal(9, 3, 9)))] * (seed % 2)),
    ]
    return [
        (type_, [sometimes(make) if (place + seed) % 3 else make() for _ in range(rows)])
        for place, (type_, make) in enumerate(makers)
    ]


@pytest.mark.parametrize(("seed", "rows"), [(0, 200), (1, 200), (2, 1), (3, 0)])
def test_random_values_cross_exactly_in_both_directions(workspace, source, seed, rows):
    columns = [("integer", list(range(rows))), *random_columns(seed, rows)]
    names = ["id", *(f"c{place}" for place in range(1, len(columns)))]
    declared = ", ".join(f"{name} {type_}" for name, (type_, _) in zip(names, columns, strict=True))
    expected = list(zip(*(values for _, values in columns), strict=True))
    with source.connect() as other:
        other.execute(f"CREATE TABLE t ({declared}); CREATE TABLE u (LIKE t)")
        with other.cursor().copy("COPY t FROM STDIN") as copy:
            for row in expected:
                copy.write_row(row)
    with open_session(workspace, PostgresWriter) as session:
        found = read(session, "t", batch_size=77)
        assert [tuple(row.values()) for row in found.to_pylist()] == expected
        session.insert("u", found.schema, found.to_batches())
    assert source.sql("SELECT u::text FROM u ORDER BY id") == source.sql("SELECT t::text FROM t ORDER BY id")


def test_the_sessions_settings_change_no_value(session):
    values = "1 AS id, 0.1::float8 + 0.2, '2026-03-04 01:02:03+05'::timestamptz, '-1 day 1 s'::interval, 'a'::bytea"
    session.execute(f"CREATE TABLE t AS SELECT {values}")
    before = read(session, "t")
    session.execute("SET DateStyle = German; SET extra_float_digits = -9; SET TimeZone = 'Asia/Kathmandu'")
    session.execute("SET IntervalStyle = sql_standard; SET bytea_output = escape")
    assert read(session, "t") == before and before[1].to_pylist() == [0.1 + 0.2]


@pytest.mark.parametrize(
    ("type_", "value", "reason"),
    [
        ("numeric(9,2)", "'NaN'::numeric", "NaN"),
        ("numeric(9,2)", "1.001", "more digits"),
        ("numeric(9,2)", "1.00001", "more digits"),
        ("numeric(9,2)", "1e7", "more digits"),
        ("numeric(30,2)", "1e28", "more digits"),
        ("numeric(30,2)", "1e20 + 0.001", "more digits"),
        ("interval", "'3000000 hours'::interval", "292 years"),
        ("integer[]", "'{{1},{2}}'::int[]", "several dimensions"),
        ("integer[]", "'[0:0]={1}'::int[]", "start at 1"),
        ("timestamp without time zone", "'294276-01-01'::timestamp", "294246"),
    ],
)
def test_a_value_that_arrow_cannot_hold_is_refused_by_its_column(session, type_, value, reason):
    declared = PgType("array", "", inner=builtin(type_[:-2])) if type_.endswith("[]") else builtin(type_)
    schema = pa.schema(declared.field(name) for name in ("good", "bad"))
    with pytest.raises(AdapterError, match=f'"bad".*{reason}.*as_text'):
        list(fetch(session, f"SELECT NULL, {value}", schema))


def test_a_small_read_takes_one_round_trip(workspace, source):
    with proxy_to(source.server.port) as proxy:
        login = {**source.credential["credentials"], "port": proxy.port}
        workspace.vault(source={"type": "basic", "credentials": login}, target=source)
        with open_session(workspace) as session:
            session.execute("BEGIN")
            before = proxy.round_trips
            assert numbers(fetch(session, MANY.format(3), NUMBERS, "SELECT WHERE FALSE")) == [1, 2, 3]
            assert proxy.round_trips == before + 1


def test_a_read_that_is_given_up_keeps_the_snapshot(session, source):
    snapshot = session.scalar("SELECT txid_current_snapshot()::text")
    source.sql("CREATE TABLE later ()")
    for endless in (fetch(session, MANY.format(2**30), NUMBERS), copy_out(session, MANY.format(2**30), "text")):
        next(endless)
        endless.close()
        assert session.scalar("SELECT txid_current_snapshot()::text") == snapshot


def test_a_read_goes_on_after_another_statement(session):
    batches = fetch(session, MANY.format(2500), NUMBERS, batch_size=10)
    first = next(batches)
    assert numbers(fetch(session, MANY.format(2), NUMBERS)) == [1, 2]
    assert numbers([first, *batches]) == list(range(1, 2501))


def test_an_error_after_the_first_rows_is_not_lost_to_another_statement(workspace, source):
    with open_session(workspace) as session:
        failing = f"{MANY.format(2500)} UNION ALL SELECT 1 / (random() * 0)::int, ''"
        next(batches := fetch(session, failing, NUMBERS, batch_size=10))
        assert session.scalar("SELECT 1") == 1
        with pytest.raises(AdapterError, match="division by zero"):
            list(batches)


def test_a_read_whose_connection_was_closed_does_not_end_in_silence(workspace, source):
    with open_session(workspace) as session:
        next(batches := fetch(session, MANY.format(2500), NUMBERS, batch_size=10))
    with pytest.raises(AdapterError, match="stopped before its end"):
        list(batches)


def test_a_paused_read_outlasts_the_idle_limit(workspace, source, monkeypatch):
    monkeypatch.setattr("openetl_dagster.runtime.connections.postgres.SHORTEST_IDLE_SECONDS", 0.2)
    source.sql(f"ALTER DATABASE {source.name} SET idle_in_transaction_session_timeout = '1s'")
    late = f"{MANY.format(39)} UNION ALL SELECT 40, '' FROM pg_sleep(0.1)"
    with open_session(workspace) as session:
        session.execute("BEGIN")
        _, rows = next(blocks := copy_out(session, late, "text"))
        time.sleep(1.4)
        assert rows < 40 and rows + sum(rows for _, rows in blocks) == 40
        assert session.scalar("SELECT 1") == 1


def test_the_trailer_is_no_row_even_if_it_fills_a_block(session):
    for rows in (254, 255, 256):
        with closing(CopyOut(session, f"SELECT generate_series(1, {rows})", "binary", block_bytes=100)) as copy:
            assert sum(len(sizes) for _, sizes in copy) == rows


def test_a_later_text_column_may_end_before_an_earlier_one_starts(session):
    session.execute("CREATE TABLE t (id, a, b) AS VALUES (1, NULL, 'x'), (2, 'y', NULL)")
    assert read(session, "t").to_pydict() == {"id": [1, 2], "a": [None, "y"], "b": ["x", None]}
