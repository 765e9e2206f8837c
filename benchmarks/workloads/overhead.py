"""What does not depend on the rows: start-up, a run with nothing to do, and many tables."""

import sys
from functools import partial

from benchmarks.measure import OPENETL, Contender, race, run
from benchmarks.workloads.bench import SOURCE, TARGET, Bench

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
