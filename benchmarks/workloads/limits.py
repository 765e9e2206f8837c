"""Peak memory where it is hardest to bound: wide rows, many bad rows, and comparing with an embedded database."""

import json
import shutil

import duckdb

from benchmarks.measure import OPENETL, run
from benchmarks.workloads.bench import SOURCE, Bench

TARGETS = {
    "DuckDB": {"adapter_id": "duckdb", "config": {"path": "out/warehouse.duckdb"}},
    "Parquet": {"adapter_id": "file", "config": {"path": "out/wide.parquet"}},
}
WIDE = SOURCE | {"config": {"table": "wide"}}
# Rows, and the bytes of each.
SHAPES = [(3000, 100_000), (500, 1_000_000), (4, 50_000_000)]
BAD_ROWS, BAD_ROW_BYTES = 45_000, 10_000
CHECKSUM = "SELECT count(*), md5(string_agg(md5(body), '' ORDER BY id)) FROM {}"


def make_wide(bench: Bench, rows: int, size: int) -> None:
    """Text that compresses as little as hex does, and that differs from row to row."""
    noise = f"SELECT string_agg(md5(n::text), '') AS text FROM generate_series(1, {size // 32}) AS n"
    bench.source.sql("DROP TABLE IF EXISTS wide; CREATE TABLE wide (id int PRIMARY KEY, body text)")
    bench.source.sql("ALTER TABLE wide ALTER body SET STORAGE EXTERNAL")
    bench.source.sql(f"INSERT INTO wide SELECT id, id || text FROM generate_series(1, {rows}) AS id, ({noise}) AS _")


def clear(bench: Bench) -> None:
    shutil.rmtree(bench.folder / "out", ignore_errors=True)
    (bench.folder / "out").mkdir()


def run_wide(bench: Bench) -> None:
    print("\n| Peak MB | DuckDB, first load | DuckDB, merge | Parquet, first load | Parquet, merge |")
    print("|---|--:|--:|--:|--:|")
    for rows, size in SHAPES:
        make_wide(bench, rows, size)
        clear(bench)
        peaks: dict[str, list[float]] = {name: [] for name in TARGETS}
        for change in ("SELECT 1", "UPDATE wide SET body = 'x' || body WHERE id % 2 = 0"):
            bench.source.sql(change)
            for name, target in TARGETS.items():
                command = bench.command("wide", source=WIDE, target=target | {"mode": "upsert"})
                peaks[name].append(run(command, bench.folder)[1])
        with duckdb.connect(bench.folder / "out/warehouse.duckdb") as database:
            for table in ("wide", f"'{bench.folder / 'out/wide.parquet'}'"):
                assert database.sql(CHECKSUM.format(table)).fetchall() == bench.source.sql(CHECKSUM.format("wide"))
        cells = " | ".join(f"{peak:,.0f}" for pair in peaks.values() for peak in pair)
        print(f"| {rows:,} rows of {size // 1000:,} kB | {cells} |", flush=True)


def run_bad_rows(bench: Bench) -> None:
    """At a fifth of the rows too, to show that memory does not grow with them."""
    sizes = BAD_ROWS // 5, BAD_ROWS
    make_wide(bench, BAD_ROWS + 1, BAD_ROW_BYTES)
    print(
        f"\n| Peak MB, bad rows of {BAD_ROW_BYTES // 1000} kB | {sizes[0]:,} rows | {sizes[1]:,} rows |\n|---|--:|--:|"
    )
    for policy, name in (("quarantine", "DuckDB"), ("quarantine", "Parquet"), ("skip_row", "DuckDB")):
        peaks = []
        for rows in sizes:
            clear(bench)
            first = [{"field": "id", "operator": "<=", "value": rows + 1}]
            source = WIDE | {"filters": first, "validation": {"schema": {"id": {"max": 1}}}}
            command = bench.command("bad", source=source, target=TARGETS[name], error_handling={"on_error": policy})
            peaks.append(run(command, bench.folder)[1])
            bench.shell(f"cd '{bench.folder}' && '{OPENETL}' status --json --config '{command[-1]}' > status.json")
            (asset,) = json.loads((bench.folder / "status.json").read_text())["assets"]
            assert asset["rejects"] == rows * (policy == "quarantine")
        print(f"| `{policy}`, into {name} | {peaks[0]:.0f} | {peaks[1]:.0f} |", flush=True)


def run_verify(bench: Bench) -> None:
    """A verify that finds a difference exits with 1, which stops the benchmark."""
    bench.make_orders()
    clear(bench)
    load = bench.command("verified", target=TARGETS["DuckDB"])
    peaks = [run(command, bench.folder)[1] for command in (load, [OPENETL, "verify", *load[2:]])]
    print(f"\n{bench.rows:,} rows into DuckDB take {peaks[0]:.0f} MB, and verifying them {peaks[1]:.0f} MB.")
