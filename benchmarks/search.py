"""From PostgreSQL into OpenSearch, and out again. MongoDB is left out, since some machines can only emulate it."""

import duckdb

from benchmarks.bench import Bench
from benchmarks.measure import Contender, race
from tests.support.opensearch import Cluster, opensearch_server


def run(bench: Bench) -> None:
    # The server indexes far more slowly than the other stores load.
    rows = max(bench.rows // 10, 1)
    ((last,),) = bench.source.sql("SELECT max(id) FROM (SELECT id FROM orders ORDER BY id LIMIT %s) AS first", [rows])
    expected = bench.source.sql("SELECT count(*), sum(id) FROM orders WHERE id <= %s", [last])
    filters = [{"field": "id", "operator": "<=", "value": last}]
    source = {"adapter_id": "postgresql", "credential_id": "source", "config": {"table": "orders"}, "filters": filters}
    parquet = bench.folder / "search.parquet"
    with opensearch_server() as port:
        cluster = Cluster(port)
        index = cluster.connector(index="orders")

        def verify_index() -> None:
            totals = {"size": 0, "track_total_hits": True, "aggs": {"ids": {"sum": {"field": "id"}}}}
            found = cluster.call("POST", "orders/_search", totals)
            assert [(found["hits"]["total"]["value"], found["aggregations"]["ids"]["value"])] == expected

        def verify_file() -> None:
            assert duckdb.read_parquet(str(parquet)).aggregate("count(*), sum(id)").fetchall() == expected

        write = bench.command("index", source=source, target=index)
        read = bench.command("scroll", source=index, target={"adapter_id": "file", "config": {"path": parquet.name}})
        for title, contender in {
            "PostgreSQL to OpenSearch": Contender("`openetl run`", write, cluster.clear, verify_index),
            "OpenSearch to Parquet": Contender("`openetl run`", read, lambda: None, verify_file),
        }.items():
            race(f"{title}, {rows:,} rows", [contender], bench.folder, bench.rounds)
