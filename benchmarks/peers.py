"""The main workloads, beside dlt and beside the limit that `psql` sets."""

import hashlib
import hmac
import shlex
import shutil
from functools import partial
from pathlib import Path

import duckdb

from benchmarks.bench import SOURCE, TARGET, Bench
from benchmarks.data import COLUMNS, DEFINITION, TYPES, checksum, portable_checksum
from benchmarks.measure import Contender, race
from tests.support.servers import HOST, Database, postgres_program

KEY = "the benchmark's key"
STEPS = {
    "transform": [
        {"type": "uppercase", "options": {"field": "status"}},
        {"type": "trim", "options": {"field": "note"}},
        {"type": "replace", "options": {"field": "note", "search": "gift", "replace": "present"}},
    ],
    "masking": [{"field": "email", "type": "hash", "options": {"key": KEY}}],
}
OURS = "`openetl run`"


def psql(database: Database, *statements: str) -> str:
    options = [part for statement in statements for part in ("-c", statement)]
    return shlex.join([postgres_program("psql"), "-qX", "-v", "ON_ERROR_STOP=1", database.dsn, *options])


def url(database: Database) -> str:
    """With a login of dlt's own, since it cannot take a password with a space."""
    if not database.sql("SELECT 1 FROM pg_roles WHERE rolname = 'peer'"):
        database.sql("CREATE ROLE peer SUPERUSER LOGIN PASSWORD 'peer'")
    return f"postgresql://peer:peer@{HOST}:{database.server.port}/{database.name}"


def dlt(bench: Bench, job: str, source: str, target: str) -> list[str]:
    return [bench.dlt, "-I", str(Path(__file__).with_name("dlt_jobs.py")), job, source, target]


def clear(bench: Bench) -> None:
    bench.target.sql("DROP SCHEMA IF EXISTS dlt, dlt_staging CASCADE")
    bench.clear_target()
    for name in ("dlt-work", "out"):
        shutil.rmtree(bench.folder / name, ignore_errors=True)
    (bench.folder / "out").mkdir()


def equal(bench: Bench, expected: object, table: str = "orders", **changed: str) -> None:
    assert checksum(bench.target, table, **changed) == expected, f"{table} differs from the source"


def run_copy(bench: Bench) -> None:
    fresh, expected = partial(clear, bench), checksum(bench.source)
    stepped = checksum(bench.source, status="upper(status)", note="replace(trim(note), 'gift', 'present')", email="''")

    def check_steps() -> None:
        equal(bench, stepped, email="''")
        sample = "SELECT email FROM orders WHERE id % 5003 = 1 ORDER BY id"
        hashes = [
            (hmac.new(KEY.encode(), e.encode(), hashlib.sha256).hexdigest(),) for (e,) in bench.source.sql(sample)
        ]
        assert bench.target.sql(sample) == hashes

    read = psql(bench.source, "COPY orders TO STDOUT (FORMAT binary)")
    write = psql(
        bench.target,
        *(f"CREATE TABLE orders ({DEFINITION})", "COPY orders FROM STDIN (FORMAT binary)"),
        "ALTER TABLE orders ADD PRIMARY KEY (id)",
    )
    theirs = dlt(bench, "copy", url(bench.source), url(bench.target))
    contenders = [
        Contender("dlt", theirs, fresh, partial(equal, bench, expected, "dlt.orders")),
        Contender("`psql`", ["sh", "-c", f"{read} | {write}"], fresh, partial(equal, bench, expected)),
        Contender(OURS, bench.command("copy"), fresh, bench.verify_copy),
        Contender(f"{OURS}, three steps and a hash", bench.command("steps", source=SOURCE | STEPS), fresh, check_steps),
    ]
    race(f"PostgreSQL to PostgreSQL, {bench.rows:,} rows", contenders, bench.folder, bench.rounds)


def run_merge(bench: Bench) -> None:
    """A fifth of the rows: half of them changed, and half new."""
    source, target, names = bench.source, bench.target, [column.split()[0] for column in COLUMNS]
    values = ", ".join(COLUMNS.values()).replace("n % 17 + 1", "n % 17 + 100")
    last = bench.rows
    numbers = f"SELECT generate_series(10, {last}, 10) UNION ALL SELECT generate_series(1, {last // 10}) + {last}"
    source.sql(f"CREATE TABLE changes ({DEFINITION}, PRIMARY KEY (id))")
    source.sql(f"INSERT INTO changes SELECT {values} FROM (SELECT n::bigint FROM ({numbers}) AS _(n)) AS numbers")
    source.sql("VACUUM (FREEZE, ANALYZE) changes")
    expected = checksum(source, "(TABLE changes UNION ALL SELECT * FROM orders WHERE id % 10 > 0) AS merged")
    theirs = dlt(bench, "merge", url(source), url(target))

    def filled(table: str = "orders") -> None:
        clear(bench)
        target.sql(f"CREATE SCHEMA dlt; CREATE TABLE {table} ({DEFINITION})")
        if table != "orders":
            # dlt merges only into columns of the types that it would have made.
            target.sql(f"ALTER TABLE {table} ALTER order_uuid TYPE varchar")
        read, write = psql(source, "COPY orders TO STDOUT"), psql(target, f"COPY {table} FROM STDIN")
        bench.shell(f"{read} | {write}")
        for statement in (
            f"ALTER TABLE {table} ADD PRIMARY KEY (id)",
            f"VACUUM (FREEZE, ANALYZE) {table}",
            "CHECKPOINT",
        ):
            target.sql(statement)

    updates = ", ".join(f"{name} = excluded.{name}" for name in names[1:])
    merge = psql(
        target,
        *("CREATE TEMP TABLE stage (LIKE orders)", "COPY stage FROM STDIN (FORMAT binary)"),
        f"INSERT INTO orders TABLE stage ON CONFLICT (id) DO UPDATE SET {updates}",
    )
    limit = ["sh", "-c", f"{psql(source, 'COPY changes TO STDOUT (FORMAT binary)')} | {merge}"]
    into = TARGET | {"config": {"table": "orders"}, "mode": "upsert"}
    ours = bench.command("merge", source=SOURCE | {"config": {"table": "changes"}}, target=into)
    contenders = [
        Contender("dlt", theirs, partial(filled, "dlt.orders"), partial(equal, bench, expected, "dlt.orders")),
        Contender("`psql`", limit, filled, partial(equal, bench, expected)),
        Contender(OURS, ours, filled, partial(equal, bench, expected)),
    ]
    race(f"Merge {bench.rows // 5:,} rows into {bench.rows:,}", contenders, bench.folder, bench.rounds)
    source.sql("DROP TABLE changes")


def run_csv(bench: Bench) -> None:
    path, fresh, expected = bench.folder / "orders.csv", partial(clear, bench), checksum(bench.source)
    bench.shell(f"{psql(bench.source, 'COPY orders TO STDOUT (FORMAT csv, HEADER)')} > {shlex.quote(str(path))}")
    load = psql(bench.target, f"CREATE TABLE orders ({DEFINITION})", "COPY orders FROM STDIN (FORMAT csv, HEADER)")

    def ours(name: str, **config: object) -> Contender:
        command = bench.command(name, source={"adapter_id": "file", "config": {"path": str(path), **config}})
        return Contender(f"{OURS}, types {name}", command, fresh, partial(equal, bench, expected))

    contenders = [
        Contender(
            "dlt", dlt(bench, "csv", str(path), url(bench.target)), fresh, partial(equal, bench, expected, "dlt.orders")
        ),
        Contender("`psql`", ["sh", "-c", f"{load} < {shlex.quote(str(path))}"], fresh, partial(equal, bench, expected)),
        ours("declared", types=TYPES),
        ours("inferred"),
    ]
    race(f"CSV to PostgreSQL, {bench.rows:,} rows", contenders, bench.folder, bench.rounds)
    path.unlink()


def run_files(bench: Bench) -> None:
    out, fresh = bench.folder / "out", partial(clear, bench)
    expected = bench.source.sql(portable_checksum("postgresql", "orders"))

    def check(file: Path | str, table: str) -> None:
        with duckdb.connect(file) as database:
            assert database.sql(portable_checksum("duckdb", table)).fetchall() == expected, f"{table} differs"

    theirs = dlt(bench, "parquet", url(bench.source), str(out))
    ours = bench.command("parquet", target={"adapter_id": "file", "config": {"path": "out/orders.parquet"}})
    contenders = [
        Contender("dlt", theirs, fresh, partial(check, ":memory:", f"'{out}/dlt/orders/*.parquet'")),
        Contender(OURS, ours, fresh, partial(check, ":memory:", f"'{out}/orders.parquet'")),
    ]
    race(f"PostgreSQL to Parquet, {bench.rows:,} rows", contenders, bench.folder, bench.rounds)
    file = out / "warehouse.duckdb"
    ours = bench.command("duckdb", target={"adapter_id": "duckdb", "config": {"path": str(file)}})
    contenders = [
        Contender("dlt", dlt(bench, "duckdb", url(bench.source), str(file)), fresh, partial(check, file, "dlt.orders")),
        Contender(OURS, ours, fresh, partial(check, file, "orders")),
    ]
    race(f"PostgreSQL to DuckDB, {bench.rows:,} rows", contenders, bench.folder, bench.rounds)
