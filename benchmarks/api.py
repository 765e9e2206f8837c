"""A REST API into DuckDB: what concurrency gains under latency, and many nested records beside dlt."""

import json
import shutil
from datetime import UTC, datetime, timedelta
from functools import partial

import duckdb
import orjson

from benchmarks.bench import OPENETL, Bench
from benchmarks.measure import Contender, race
from tests.support.api import FakeApi, Response, route

PAGE = 100
START = datetime(2025, 1, 1, tzinfo=UTC)
# With nested values as JSON columns, as we keep them, which is also dlt's fastest way.
DLT = """
import sys
import dlt
from dlt.sources.rest_api import rest_api_source

paginator = {"type": "page_number", "base_page": 1, "total_path": None}
endpoint = {"path": "orders", "data_selector": "data", "paginator": paginator}
source = rest_api_source({"client": {"base_url": sys.argv[1]}, "resources": [{"name": "orders", "endpoint": endpoint}]})
source.max_table_nesting = 0
destination = dlt.destinations.duckdb("theirs.duckdb")
pipeline = dlt.pipeline("bench", pipelines_dir="dlt-work", destination=destination, dataset_name="shop")
pipeline.run(source, loader_file_format="parquet")
"""
SUMS = (
    "SELECT count(*), sum(id), sum(round(amount * 100)), sum(epoch(updated_at)), count(note), sum(length(email)), "
    "sum((customer->>'id')::int), sum((lines->1->>'quantity')::int) FROM {}"
)


def record(n: int) -> dict[str, object]:
    return {
        "id": n,
        "amount": n * 98317 % 9999991 / 100,
        "status": ("open", "paid", "packed")[n % 3],
        "email": f"buyer{n * 6151 % 99991}@example.org",
        "note": f'gift, "{n:x}" ø' if n % 8 else None,
        "is_gift": n % 4 == 1,
        "updated_at": (START + timedelta(seconds=n * 7)).isoformat(),
        "customer": {"id": n % 99991, "name": f"Buyer {n % 99991}", "address": {"city": "Oslo", "zip": None}},
        "lines": [{"sku": f"k{(n + line) % 97}", "quantity": (n + line) % 17} for line in range(2)],
    }


class Orders(FakeApi):
    def __init__(self, count: int) -> None:
        super().__init__()
        starts = range(0, count, PAGE)
        self.pages = [orjson.dumps({"data": list(map(record, range(n, min(n + PAGE, count))))}) for n in starts]
        self.sums = [0] * 8
        for n in range(count):
            row = record(n)
            values = [1, n, n * 98317 % 9999991, START.timestamp() + n * 7, n % 8 > 0, len(row["email"])]
            self.sums = [a + b for a, b in zip(self.sums, [*values, n % 99991, (n + 1) % 17], strict=True)]

    @route("GET", "/orders")
    def orders(self, request):
        number = int(request.query["page"])
        page = self.pages[number - 1] if number <= len(self.pages) else b'{"data": []}'
        return Response(200, page, {"Content-Type": "application/json"})


def run(bench: Bench) -> None:
    folder = bench.folder / "api"
    folder.mkdir()

    def clear() -> None:
        shutil.rmtree(folder / "dlt-work", ignore_errors=True)
        for file in folder.glob("*.duckdb*"):
            file.unlink()

    def verify(api: Orders, file: str = "warehouse.duckdb", table: str = "orders") -> None:
        with duckdb.connect(folder / file) as target:
            assert list(target.sql(SUMS.format(table)).fetchall()[0]) == api.sums, f"{file} differs from the API"

    def ours(api: Orders, at_once: int) -> list[str]:
        paging = {"type": "page", "start": 1, "recheck": False}
        source = {"adapter_id": "http", "config": {"url": f"{api.url}/orders", "paging": paging}}
        config = folder / f"{at_once}.json"
        config.write_text(
            json.dumps({"id": "bench", "source": source, "rate_limiting": {"concurrent_requests": at_once}})
        )
        return [OPENETL, "run", "--config", str(config)]

    with Orders(max(bench.rows // 250, PAGE)) as api:
        api.latency, spans = 0.05, {1: [], 8: []}

        def measured(at_once: int) -> None:
            verify(api)
            spans[at_once].append(api.requests[-1].at - api.requests[0].at + api.latency)
            api.requests.clear()

        contenders = [Contender(f"{n} at once", ours(api, n), clear, partial(measured, n)) for n in spans]
        race(f"{len(api.pages)} pages with 50 ms of latency", contenders, folder, bench.rounds)
        for at_once, seconds in spans.items():
            print(f"{at_once} at once: {sorted(seconds)[len(seconds) // 2]:.1f} s from first request to last reply")
    with Orders(bench.rows // 10) as api:
        theirs = [bench.dlt, "-c", DLT, api.url]
        contenders = [
            Contender("dlt", theirs, clear, partial(verify, api, "theirs.duckdb", "shop.orders")),
            Contender("`openetl run`", ours(api, 1), clear, partial(verify, api)),
        ]
        race(f"REST to DuckDB, {bench.rows // 10:,} nested records", contenders, folder, bench.rounds)
