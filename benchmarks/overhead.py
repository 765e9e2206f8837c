"""What does not depend on the rows: start-up, a run with nothing to do, many tables, and how memory grows."""

import sys
from functools import partial

from benchmarks.bench import OPENETL, SOURCE, TARGET, Bench
from benchmarks.data import make_orders
from benchmarks.measure import Contender, race, run
from benchmarks.peers import STEPS, clear

EMPTY_ASSET = """
import dagster as dg
dg.materialize([dg.asset(name="empty")(lambda: None)], instance=dg.DagsterInstance.get())
"""
DEFINITIONS = """
import sys
from openetl_dagster import build_definitions
assert len(build_definitions(sys.argv[1]).get_repository_def().asset_graph.materializable_asset_keys) == 500
"""


def nothing() -> None:
    pass


def run_startup(bench: Bench) -> None:
    bench.source.sql("CREATE TABLE idle AS SELECT 1 AS id, now() AS at; ALTER TABLE idle ADD PRIMARY KEY (id)")
    idle = bench.command("idle", source=SOURCE | {"config": {"table": "idle"}}, cdc={"tracking_column": "at"})
    (home := bench.folder / "home").mkdir()
    (home / "dagster.yaml").write_text("telemetry: {enabled: false}")
    empty = ["env", f"DAGSTER_HOME={home}", sys.executable, "-c", EMPTY_ASSET]

    def check() -> None:
        assert bench.target.sql("TABLE idle") == bench.source.sql("TABLE idle")

    contenders = [
        Contender("Dagster materializing an empty asset", empty, nothing, nothing),
        Contender("`openetl run` with nothing to do", idle, nothing, check),
        Contender("`openetl --help`", [OPENETL, "--help"], nothing, nothing),
    ]
    for contender in contenders:
        run(contender.command, bench.folder)
    race("Start-up", contenders, bench.folder, max(bench.rounds, 5))


def run_tables(bench: Bench) -> None:
    names = [f"t{number:03}" for number in range(500)]
    bench.source.sql("CREATE SCHEMA many;" + "".join(f"CREATE TABLE many.{n} AS SELECT '{n}' AS name;" for n in names))
    source, target = SOURCE | {"config": {"schema": "many", "tables": ["*"]}}, TARGET | {"config": {"schema": "many"}}
    command = bench.command("many", source=source, target=target)

    def check() -> None:
        assert bench.target.sql(" UNION ALL ".join(f"TABLE many.{name}" for name in names)) == [(n,) for n in names]

    contenders = [
        Contender("`openetl run`", command, partial(bench.target.sql, "DROP SCHEMA IF EXISTS many CASCADE"), check),
        Contender("Loading the definitions", [sys.executable, "-c", DEFINITIONS, command[-1]], nothing, nothing),
    ]
    race("500 tables", contenders, bench.folder, bench.rounds)


def run_memory(bench: Bench) -> None:
    """At a fifth of the rows, and at twice as many."""
    pipelines = {
        "To PostgreSQL": {},
        "With three steps and a hash": {"source": SOURCE | STEPS},
        "To Parquet": {"target": {"adapter_id": "file", "config": {"path": "out/orders.parquet"}}},
        "To DuckDB": {"target": {"adapter_id": "duckdb", "config": {"path": "out/warehouse.duckdb"}}},
    }
    sizes, peaks = (bench.rows // 5, bench.rows * 2), {name: [] for name in pipelines}
    for rows in sizes:
        sized = Bench(bench.source.server.database(), bench.target, bench.folder, rows, 1)
        make_orders(sized.source, rows)
        for name, keys in pipelines.items():
            clear(sized)
            peaks[name].append(run(sized.command("memory", **keys), bench.folder)[1])
        bench.source.sql(f"DROP DATABASE {sized.source.name}")
    print(f"\n| Peak MB, from PostgreSQL | {sizes[0]:,} rows | {sizes[1]:,} rows | Growth |\n|---|--:|--:|--:|")
    for name, (small, large) in peaks.items():
        print(f"| {name} | {small:.0f} | {large:.0f} | {large / small - 1:.0%} |")
