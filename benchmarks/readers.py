"""Each file reader, into Parquet, at a usual size and at ten times that."""

import shutil
from functools import partial
from pathlib import Path

import duckdb

from benchmarks.bench import Bench
from benchmarks.measure import Contender, race
from benchmarks.measure import run as measure

# The usual size of each, as a share of the benchmark's rows.
SHARES = {"parquet": 25, "csv": 25, "jsonl": 125, "json": 125, "xml": 400, "xlsx": 400}
ORDERS = """
SELECT n AS id, n * 6151 % 99991 AS customer_id, (n * 98317 % 9999991 * 0.01)::decimal(12,2) AS amount,
    ['open', 'paid', 'packed'][n % 3 + 1] AS status, format('buyer{}@example.org', n * 6151 % 99991) AS email,
    CASE WHEN n % 8 > 0 THEN format('gift, "{}" ø', md5(n::text)) END AS note, n % 4 = 1 AS is_gift,
    date '2025-01-01' + (n % 365)::int AS ship_date
FROM range($rows) AS numbers(n)
"""
CHECKSUM = """
SELECT count(*), sum(hash(id::bigint, customer_id::bigint, amount::decimal(12,2), status, email, note, is_gift,
    ship_date::date)) FROM read_parquet(?)
"""


def run(bench: Bench) -> None:
    folder, contenders = bench.folder / "readers", []
    folder.mkdir()
    output = folder / "out" / "orders.parquet"
    for extension, share in SHARES.items():
        for rows in (bench.rows // share, 10 * (bench.rows // share)):
            seed, path = folder / f"seed{rows}.parquet", folder / f"{rows}.{extension}"
            if not seed.exists():
                duckdb.sql(ORDERS, params={"rows": rows}).write_parquet(str(seed))
            measure(copy(bench, seed, path), bench.folder)
            name = f"{extension}, {rows:,} rows, {path.stat().st_size / 2**20:,.0f} MB"
            clear = partial(shutil.rmtree, output.parent, ignore_errors=True)
            contenders.append(Contender(name, copy(bench, path, output), clear, partial(verify, seed, output)))
    # One round, since peak memory hardly varies.
    race("File readers", contenders, bench.folder, 1)
    shutil.rmtree(folder)


def copy(bench: Bench, source: Path, target: Path) -> list[str]:
    ends = [{"adapter_id": "file", "config": {"path": str(path)}} for path in (source, target)]
    return bench.command(f"{source.name}-{target.name}", source=ends[0], target=ends[1])


def verify(seed: Path, output: Path) -> None:
    expected, found = (duckdb.execute(CHECKSUM, [str(path)]).fetchall() for path in (seed, output))
    assert found == expected, "the target differs from the source"
