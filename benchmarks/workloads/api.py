"""A REST API into DuckDB: what concurrency gains under latency."""

import statistics
from contextlib import closing
from functools import partial

from benchmarks.measure import Contender, race
from benchmarks.routes.data import Data
from benchmarks.routes.stores import DuckDb, Rest
from benchmarks.workloads.bench import Bench


def run(bench: Bench) -> None:
    data = bench.enter_context(closing(Data("nested", bench.scale / 25, bench.folder / "data")))
    source = bench.enter_context(closing(Rest("rest", data, bench.servers, bench.folder / "source")))
    target = DuckDb("duckdb", data, bench.servers, bench.folder / "target")
    source.fill()
    api, spans = source.api, {1: [], 8: []}
    api.latency = 0.05

    def measured(at_once: int) -> None:
        assert target.checksum(source.table) == data.checksum(source.table, "FROM orders"), "the target differs"
        spans[at_once].append(api.requests[-1].at - api.requests[0].at + api.latency)
        api.requests.clear()

    def contender(at_once: int) -> Contender:
        ends = {"source": source.connector(reading=True), "target": target.connector(reading=False)}
        command = bench.command(f"at-once-{at_once}", **ends, rate_limiting={"concurrent_requests": at_once})
        clear = partial(target.path.unlink, missing_ok=True)
        return Contender(f"{at_once} at once", command, clear, partial(measured, at_once))

    race(f"{len(api.pages)} pages with 50 ms of latency", list(map(contender, spans)), bench.folder, bench.rounds)
    for at_once, seconds in spans.items():
        print(f"{at_once} at once: {statistics.median(seconds):.1f} s from first request to last reply")
