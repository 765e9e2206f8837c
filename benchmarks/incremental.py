"""Syncs into a large indexed table, and a one-year daily backfill."""

import sqlite3

from benchmarks.bench import Bench
from benchmarks.data import checksum
from benchmarks.measure import Contender, race, run


def run_syncs(bench: Bench) -> None:
    bench.clear_target()
    bench.source.sql("CREATE INDEX by_time ON orders (updated_at)")
    command = bench.command("incremental", cdc={"tracking_column": "updated_at", "lookback": "1s"})
    run(command, bench.folder)
    bench.target.sql("VACUUM (ANALYZE) orders")

    def change() -> None:
        # A second apart, so that the lookback reads next to none of them again.
        bench.source.sql(f"""UPDATE orders SET quantity = quantity + 1,
            updated_at = (SELECT max(updated_at) FROM orders) + id * 1000 / {bench.rows} * interval '1 s'
            WHERE id IN (SELECT n * ({bench.rows} / 1000) FROM generate_series(1, 1000) AS n)""")

    contenders = [
        Contender("No change", command, lambda: None, bench.verify_copy),
        Contender("1,000 changed rows", command, change, bench.verify_copy),
    ]
    race(f"Incremental sync, {bench.rows:,} rows", contenders, bench.folder, bench.rounds)


def run_backfill(bench: Bench) -> None:
    command = bench.command("backfill", partitions={"every": "daily", "start": "2025-01-01", "column": "updated_at"})

    def runs() -> int:
        history = bench.folder / ".openetl/dagster/history/runs.db"
        return sqlite3.connect(history).execute("SELECT count(*) FROM runs").fetchone()[0] if history.exists() else 0

    def verify() -> None:
        assert runs() == before + 1, "the backfill was not a single run"
        assert checksum(bench.target) == checksum(bench.source, where="updated_at < '2026-01-01'")

    before = runs()
    year = Contender("One run", [*command, "--from", "2025-01-01", "--to", "2025-12-31"], bench.clear_target, verify)
    race(f"Backfill of 365 days, {bench.rows:,} rows", [year], bench.folder, 1)
