"""A one-year daily backfill."""

import sqlite3

from benchmarks.measure import Contender, race
from benchmarks.workloads.bench import Bench


def run(bench: Bench) -> None:
    bench.make_orders()
    command = bench.command("backfill", partitions={"every": "daily", "start": "2025-01-01", "column": "updated_at"})

    def runs() -> int:
        history = bench.folder / ".openetl/dagster/history/runs.db"
        return sqlite3.connect(history).execute("SELECT count(*) FROM runs").fetchone()[0] if history.exists() else 0

    def verify() -> None:
        assert runs() == before + 1, "the backfill was not a single run"
        assert bench.checksum(bench.target) == bench.checksum(bench.source, where="updated_at < '2026-01-01'")

    before = runs()
    year = Contender("One run", [*command, "--from", "2025-01-01", "--to", "2025-12-31"], bench.clear_target, verify)
    race(f"Backfill of 365 days, {bench.rows:,} rows", [year], bench.folder, 1)
