"""Runs the workloads against a fresh PostgreSQL server, and prints a Markdown table for each."""

import argparse
import os
import tempfile
from pathlib import Path
from pkgutil import resolve_name

from benchmarks.bench import Bench
from benchmarks.data import make_orders
from tests.support.servers import postgres_server

WORKLOADS = {
    "copy": "peers:run_copy",
    "merge": "peers:run_merge",
    "csv": "peers:run_csv",
    "files": "peers:run_files",
    "startup": "overhead:run_startup",
    "tables": "overhead:run_tables",
    "memory": "overhead:run_memory",
    "wide": "limits:run_wide",
    "bad-rows": "limits:run_bad_rows",
    "verify-duckdb": "limits:run_verify",
    "search": "search:run",
    "steps": "steps:run",
    "backfill": "incremental:run_backfill",
    "incremental": "incremental:run_syncs",
    "mysql": "mysql:run",
    "readers": "readers:run",
    "s3": "s3:run",
    "api": "api:run",
    "log": "log:run",
    "verify": "verify:run",
    "flow": "flow:run",
    "airbyte": "airbyte:run",
}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("--only", action="append", choices=WORKLOADS, help="a workload; by default, all")
parser.add_argument("--rows", type=int, default=5_000_000)
parser.add_argument("--rounds", type=int, default=3)
options = parser.parse_args()
os.environ.pop("DAGSTER_HOME", None)

with postgres_server("-c max_wal_size=8GB -c autovacuum=off") as server, tempfile.TemporaryDirectory() as folder:
    bench = Bench(server.database(), server.database(), Path(folder), options.rows, options.rounds)
    make_orders(bench.source, options.rows)
    for name in options.only or WORKLOADS:
        resolve_name(f"benchmarks.{WORKLOADS[name]}")(bench)
