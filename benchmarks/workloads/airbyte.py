"""A recorded Airbyte stream, replayed at two sizes: the reader alone, and a whole `openetl run` into DuckDB."""

import json
import sys
from functools import partial
from pathlib import Path

import duckdb

from benchmarks.measure import run as measure
from benchmarks.workloads.bench import Bench

ORDERS = """
SELECT n AS id, n * 6151 % 99991 AS customer_id, (n * 98317 % 9999991)::double / 100 AS amount,
    ['open', 'paid', 'packed'][n % 3 + 1] AS status, format('buyer{}@example.org', n * 6151 % 99991) AS email,
    CASE WHEN n % 8 > 0 THEN format('gift, "{}" ø', md5(n::text)) END AS note, n % 4 = 1 AS is_gift,
    date '2025-01-01' + (n % 365)::int AS ship_date,
    strftime(timestamp '2026-01-01' + n * interval 1 second, '%Y-%m-%dT%H:%M:%SZ') AS updated_at,
    {'city': 'Oslo', 'floor': n % 9} AS address
FROM range(ROWS) AS numbers(n)
"""
# A state after every thousand records.
MESSAGES = """
SELECT json_object('type', 'RECORD', 'record', json_object('stream', 'orders', 'emitted_at', 1767225600000, 'data', o))
    || CASE WHEN id % 1000 = 999 THEN chr(10) || '{"type":"STATE","state":{"data":{"id":' || id || '}}}' ELSE '' END
FROM (ORDERS) AS o
"""
CHECKSUM = """
SELECT count(*), sum(hash(id, customer_id, amount, status, email, note, is_gift, ship_date, updated_at::timestamptz,
    address::json->>'floor')) FROM
"""
PROPERTIES = {
    **{name: {"type": "integer"} for name in ("id", "customer_id")},
    **{name: {"type": ["null", "string"]} for name in ("status", "email", "note")},
    "amount": {"type": "number"},
    "is_gift": {"type": "boolean"},
    "ship_date": {"type": "string", "format": "date"},
    "updated_at": {"type": "string", "format": "date-time"},
    "address": {"type": "object"},
}
STREAM = {
    "name": "orders",
    "json_schema": {"properties": PROPERTIES},
    "supported_sync_modes": ["incremental"],
    "source_defined_cursor": True,
    "default_cursor_field": ["updated_at"],
    "source_defined_primary_key": [["id"]],
}
REPLAY = ["sh", "-c", 'exec cat "recorded-$1.jsonl"', "replay"]
# From the first byte to the last typed batch, with each key's last version found.
READER = """
import sys, time
from pathlib import Path
from openetl_dagster.core.source import ReadRequest
from openetl_dagster.project.project import Project

project = Project.load(sys.argv[1])
side = project.plans["bench"][0].source
source = side.adapter.open_source(side.connection(project.open_vault()))
started = time.monotonic()
(extract,) = source.extract([request := ReadRequest("orders")], source.resources)
rows = sum(map(len, extract.rows(request.query(extract.schema.columns))))
Path("reader.json").write_text(f"[{rows}, {time.monotonic() - started}]")
"""


def run(bench: Bench) -> None:
    folder, warehouse = bench.folder, bench.folder / "airbyte.duckdb"
    (folder / "recorded-discover.jsonl").write_text(json.dumps({"type": "CATALOG", "catalog": {"streams": [STREAM]}}))
    source = {"adapter_id": "airbyte", "config": {"command": REPLAY, "streams": ["orders"]}}
    command = bench.command("airbyte", source=source, target={"config": {"path": warehouse.name}}, cdc={})
    print("\n| Recorded Airbyte stream, 10 fields | Median s | Records/s | Peak MB |\n|---|--:|--:|--:|")
    for rows in (bench.rows // 10, bench.rows):
        orders = ORDERS.replace("ROWS", str(rows))
        _record(orders, folder / "recorded-read.jsonl")
        contenders = {
            "Reader": partial(_read, folder, command[-1], rows),
            "`openetl run`": partial(_sync, command, warehouse, orders),
        }
        for name, attempt in contenders.items():
            results = sorted(attempt() for _ in range(bench.rounds))
            seconds, peak = results[len(results) // 2][0], max(peak for _, peak in results)
            print(f"| {name}, {rows:,} records | {seconds:.1f} | {rows / seconds:,.0f} | {peak:.0f} |", flush=True)
    for path in (folder / "recorded-read.jsonl", warehouse):
        path.unlink()


def _record(orders: str, path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        for batch in duckdb.sql(MESSAGES.replace("ORDERS", orders)).to_arrow_reader(65536):
            file.writelines(f"{line}\n" for line in batch[0].to_pylist())


def _read(folder: Path, config: str, rows: int) -> tuple[float, float]:
    _, peak = measure([sys.executable, "-c", READER, config], folder)
    found, seconds = json.loads((folder / "reader.json").read_text())
    assert found == rows, "the reader lost rows"
    return seconds, peak


def _sync(command: list[str], warehouse: Path, orders: str) -> tuple[float, float]:
    warehouse.unlink(missing_ok=True)
    result = measure(command, warehouse.parent)
    with duckdb.connect(warehouse) as database:
        found, expected = (database.sql(f"{CHECKSUM} {rows}").fetchall() for rows in ("orders", f"({orders})"))
    assert found == expected, "the target differs from the recording"
    return result
