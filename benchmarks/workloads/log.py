"""PostgreSQL's log: keeping up with pgbench, many small transactions, and a single large one."""

import re
import subprocess
import time

from benchmarks import measure
from benchmarks.workloads.bench import SOURCE, Bench
from tests.support.servers import Database, postgres_program, wait_until

LARGEST_TRANSACTION = 2_000_000
PGBENCH_TABLES = [f"pgbench_{name}" for name in ("accounts", "branches", "tellers", "history")]


def run(bench: Bench) -> None:
    print("\n| Log CDC | Changes | Made a second | Applied a second | Sync s | Peak MB |\n|---|--:|--:|--:|--:|--:|")
    bench.rows = min(bench.rows, LARGEST_TRANSACTION)
    _pgbench(bench)
    _orders(bench)


def _pgbench(bench: Bench) -> None:
    pgbench, scale = [postgres_program("pgbench"), bench.source.dsn], max(bench.rows // 200_000, 1)
    subprocess.run([*pgbench, "--initialize", "--quiet", f"--scale={scale}"], check=True, capture_output=True)
    bench.source.sql("ALTER TABLE pgbench_history ADD id bigserial PRIMARY KEY")
    command = bench.command("pgbench", source={**SOURCE, "config": {"tables": PGBENCH_TABLES}}, cdc={"method": "log"})
    measure.run(command, bench.folder)
    subscriber = bench.servers.postgresql.database(f"TEMPLATE {bench.source.name}")
    bench.source.sql(f"CREATE PUBLICATION floor FOR TABLE {', '.join(PGBENCH_TABLES)}")
    bench.source.sql("SELECT pg_create_logical_replication_slot('floor', 'pgoutput')")
    seconds = 6 * scale
    load = [*pgbench, "--no-vacuum", "--client=2", "--protocol=prepared", f"--time={seconds}"]
    said = subprocess.run(load, check=True, capture_output=True, text=True).stdout
    # Each transaction changes a row of each table.
    changes = 4 * int(re.findall(r"actually processed: (\d+)", said)[0])
    _sync("pgbench", bench, command, changes, seconds)
    floor = _subscribe(bench.source, subscriber)
    print(f"| The same, by PostgreSQL's own subscription | {changes:,} | | {changes / floor:,.0f} | {floor:.1f} | |")
    for table in PGBENCH_TABLES:
        checksum = f"SELECT count(*), sum(hash_record_extended(t, 0)) FROM {table} AS t"
        assert bench.target.sql(checksum) == subscriber.sql(checksum) == bench.source.sql(checksum), f"{table} differs"
    _drop_slot(bench, command)


def _subscribe(source: Database, subscriber: Database) -> float:
    """The seconds until it has caught up."""
    marker = "INSERT INTO pgbench_history DEFAULT VALUES RETURNING id"
    ((last,),), started = source.sql(marker), time.monotonic()
    options = "create_slot = false, slot_name = floor, copy_data = false"
    subscriber.sql(f"CREATE SUBSCRIPTION floor CONNECTION $${source.dsn}$$ PUBLICATION floor WITH ({options})")
    wait_until(lambda: subscriber.sql(f"SELECT 1 FROM pgbench_history WHERE id = {last}"), measure.LONGEST_SECONDS)
    seconds = time.monotonic() - started
    subscriber.sql("DROP SUBSCRIPTION floor")
    for database in (source, subscriber):
        database.sql(f"DELETE FROM pgbench_history WHERE id = {last}")
    return seconds


def _orders(bench: Bench) -> None:
    bench.make_orders()
    command, half = bench.command("log", cdc={"method": "log"}), bench.rows // 2
    measure.run(command, bench.folder)
    small = f"""DO $$ BEGIN FOR n IN 0..{half // 100 - 1} LOOP
        UPDATE orders SET quantity = quantity + 1 WHERE id BETWEEN n * 200 + 1 AND n * 200 + 90;
        DELETE FROM orders WHERE id BETWEEN n * 200 + 91 AND n * 200 + 95;
        UPDATE orders SET id = -id WHERE id BETWEEN n * 200 + 96 AND n * 200 + 100;
        COMMIT; END LOOP; END $$"""
    for name, changes, statement in (
        ("One transaction", bench.rows, "UPDATE orders SET amount = amount + 1"),
        ("Transactions of 100", half, small),
    ):
        started = time.monotonic()
        bench.source.sql(statement)
        _sync(name, bench, command, changes, time.monotonic() - started)
        bench.verify_copy()
    _drop_slot(bench, command)


def _drop_slot(bench: Bench, command: list[str]) -> None:
    measure.run([command[0], "state", "reset", *command[2:]], bench.folder)


def _sync(name: str, bench: Bench, command: list[str], changes: int, made_in: float) -> None:
    """The time is that of the whole process."""
    seconds, peak_mb = measure.run(command, bench.folder)
    rates = f"{changes / made_in:,.0f} | {changes / seconds:,.0f}"
    print(f"| {name} | {changes:,} | {rates} | {seconds:.1f} | {peak_mb:.0f} |", flush=True)
