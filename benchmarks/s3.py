"""Parquet and CSV to and from S3 (moto, on loopback), beside the same copy on local disk."""

import json

import duckdb

from benchmarks.bench import OPENETL, SOURCE, Bench
from benchmarks.measure import Contender, race
from tests.support.s3 import moto_server
from tests.support.workspace import duck, file


def run(bench: Bench) -> None:
    with moto_server() as server:
        bucket, vault = server.bucket(), bench.folder / "s3-vault.json"
        vault.write_text(json.dumps({"source": bench.source.credential, "s3": bucket.credential}))
        expected = bench.source.sql("SELECT count(*), sum(amount) FROM orders")
        database = bench.folder / "s3.duckdb"

        def command(name: str, source: object, target: object) -> list[str]:
            config = bench.folder / f"s3-{name}.json"
            config.write_text(json.dumps({"id": "bench", "source": source, "target": target}))
            return [OPENETL, "run", "--config", str(config), "--vault", str(vault)]

        def verify() -> None:
            with duckdb.connect(database) as copy:
                assert copy.sql("SELECT count(*), sum(amount::decimal(12,2)) FROM orders").fetchall() == expected

        def clear() -> None:
            database.unlink(missing_ok=True)

        for name in ("orders.parquet", "orders.csv"):
            places = {"local disk": file(f"lake/{name}"), "S3": bucket(f"lake/{name}")}
            # What is written is verified when it is read back.
            writes = [Contender(at, command(f"to-{at}", SOURCE, place), clear, clear) for at, place in places.items()]
            race(f"PostgreSQL to {name}, {bench.rows:,} rows", writes, bench.folder, bench.rounds)
            target = duck(path=database.name)
            reads = [Contender(at, command(f"from-{at}", place, target), clear, verify) for at, place in places.items()]
            race(f"{name} to DuckDB, {bench.rows:,} rows", reads, bench.folder, bench.rounds)
