"""A flow with two joins and a lambda, against the same query written by hand in Polars."""

import json
import statistics
import subprocess
import sys
from pathlib import Path

import polars as pl
from polars.testing import assert_frame_equal

from benchmarks.measure import OPENETL
from benchmarks.workloads.bench import Bench

INPUTS = {
    "sales": {"sale_id": "integer", "customer_id": "integer", "product": "string", "quantity": "integer",
              "price": "string"},
    "customers": {"customer_id": "integer", "name": "string", "country": "string"},
    "products": {"product": "string", "category": "string", "cost": "float"},
}  # fmt: skip
OUTPUT = {
    "sale_id": "integer",
    "name": "string",
    "country": "string",
    "category": "string",
    "cost": "float",
    "total": "float",
}
OPERATIONS = [
    {"operation_type": "bind", "right_file_path": "customers", "left_on": "customer_id", "right_on": "customer_id",
     "columns_to_add": ["name", "country"]},
    {"operation_type": "bind", "right_file_path": "products", "left_on": "product", "right_on": "product",
     "columns_to_add": ["category", "cost"]},
    {"operation_type": "application", "output_column": "total",
     "function_str": "lambda r: float(r['price'].replace('$', '')) * r['quantity']"},
]  # fmt: skip
BY_HAND = """
import sys, time
import polars as pl
format_, started = sys.argv[1], time.monotonic()
scan = lambda name: getattr(pl, f"scan_{format_}")(f"{name}.{format_}")
query = (
    scan("sales")
    .join(scan("customers"), on="customer_id", how="left", maintain_order="left")
    .join(scan("products"), on="product", how="left", maintain_order="left")
    .select(
        "sale_id", "name", "country", "category", "cost",
        total=pl.col("price").str.replace_all("$", "", literal=True).cast(pl.Float64) * pl.col("quantity"),
    )
)
getattr(query, f"sink_{format_}")(f"by_hand.{format_}")
print(time.monotonic() - started)
"""


def run(bench: Bench) -> None:
    folder = bench.folder / "flow"
    print(f"\n| Flow, {bench.rows:,} rows, start-up aside | Polars by hand s | Flow s | Ratio |\n|---|--:|--:|--:|")
    for format_ in ("csv", "parquet"):
        make_project(folder, bench.rows, format_)
        by_hand, ours = [], []
        for _ in range(bench.rounds):
            by_hand.append(float(_output([sys.executable, "-c", BY_HAND, format_], folder)))
            ours.append(json.loads(_output([OPENETL, "run", "--json"], folder))["assets"][0]["duration_ms"] / 1000)
            read = getattr(pl, f"read_{format_}")
            assert_frame_equal(
                read(folder / f"report.{format_}"), read(folder / f"by_hand.{format_}"), check_exact=True
            )
        theirs, flow = statistics.median(by_hand), statistics.median(ours)
        print(f"| {format_} to {format_} | {theirs:.2f} | {flow:.2f} | {flow / theirs:.2f} |", flush=True)


def make_project(folder: Path, rows: int, format_: str) -> None:
    number = pl.col("n")

    def chance(seed: int, below: int) -> pl.Expr:
        return (number.hash(seed) % below).cast(pl.Int64)

    columns = {
        # Some sales have no customer.
        "sales": (rows, number, chance(1, 101_000), pl.format("Product {}", chance(2, 2000)), chance(3, 9) + 1,
                  pl.format("${}.{}", chance(4, 900), chance(5, 90) + 10)),
        "customers": (100_000, number, pl.format("Customer {}", number), pl.format("Country {}", chance(6, 60))),
        "products": (2000, pl.format("Product {}", number), pl.format("Category {}", chance(7, 25)),
                     chance(8, 4000) / 4),
    }  # fmt: skip
    (folder / "pipelines").mkdir(parents=True, exist_ok=True)
    for name, (count, *values) in columns.items():
        frame = pl.select(n=pl.int_range(count)).select(**dict(zip(INPUTS[name], values, strict=True)))
        getattr(frame, f"write_{format_}")(folder / f"{name}.{format_}")
    config = {
        "inputs": {name: {"path": f"{name}.{format_}", "file_schema": {"columns": INPUTS[name]}} for name in INPUTS},
        "outputs": {"report": {"path": f"report.{format_}", "file_schema": {"columns": OUTPUT}}},
    }
    (folder / "openetl.yaml").write_text(json.dumps(config))
    (folder / "pipelines/report.yaml").write_text(json.dumps({"source": "sales", "operations": OPERATIONS}))


def _output(command: list[str], folder: Path) -> str:
    return subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True, check=True).stdout
