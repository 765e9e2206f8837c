"""A first load from PostgreSQL into PostgreSQL, with its primary key."""

import shlex

from benchmarks.bench import Bench
from benchmarks.data import DEFINITION
from benchmarks.measure import Contender, race
from tests.support.servers import postgres_program


def run(bench: Bench) -> None:
    psql = [postgres_program("psql"), "-qX", "-v", "ON_ERROR_STOP=1"]
    read = [*psql, bench.source.dsn, "-c", "COPY orders TO STDOUT (FORMAT binary)"]
    write = [
        *(*psql, bench.target.dsn, "-c", f"CREATE TABLE orders ({DEFINITION})"),
        *("-c", "COPY orders FROM STDIN (FORMAT binary)", "-c", "ALTER TABLE orders ADD PRIMARY KEY (id)"),
    ]
    commands = {
        "`psql` binary COPY pipe": ["sh", "-c", f"{shlex.join(read)} | {shlex.join(write)}"],
        "`openetl run`, passthrough": bench.command("passthrough"),
        "`openetl run`, Arrow": bench.command("arrow", streaming={"passthrough": False}),
    }
    contenders = [Contender(name, command, bench.clear_target, bench.verify_copy) for name, command in commands.items()]
    race(f"First load, {bench.rows:,} rows", contenders, bench.folder, bench.rounds)
