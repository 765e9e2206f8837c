"""The floor of a route: the stores' own bulk tools, with no state, no checks and no guarantee.

`psql` pipes between PostgreSQL databases, and DuckDB alone writes its own files, Parquet, CSV and JSON Lines. Any other
target loads a file that was made for it beforehand, while the source is read and its rows are thrown away.
"""

import shlex
from pathlib import Path

from benchmarks.peer import dlt_program
from benchmarks.routes.contenders import Trip
from benchmarks.routes.data import Table
from benchmarks.routes.databases import POSTGRESQL_TYPES, Postgresql
from tests.support.servers import postgres_program

PIPES = 8


def floor(trip: Trip, reference: Postgresql | None) -> list[str]:
    """`reference` has the same rows, if the target is PostgreSQL."""
    route, tables = trip.route, trip.source.data.tables
    if route.source == route.target == "postgresql":
        tasks = [{"shell": _pipe(trip, tables[start::PIPES])} for start in range(min(PIPES, len(tables)))]
    elif route.target in ("postgresql", "mariadb", "sqlite"):
        tasks = [task for table in tables for task in (_drain(trip, table), {"shell": _load(trip, table, reference)})]
    else:
        tasks = [_by_duckdb(trip, table) for table in tables]
    job = {"tasks": tasks, "database": trip.addresses[1] if route.target == "duckdb" else ":memory:"}
    return [dlt_program("python"), "-I", str(Path(__file__).with_name("floor_job.py")), trip.save("job.json", job)]


def _psql(url: str, *statements: str) -> str:
    options = [part for statement in statements for part in ("-c", statement)]
    return shlex.join([postgres_program("psql"), "-qX", "-v", "ON_ERROR_STOP=1", url, *options])


def _copy_in(trip: Trip, table: Table, format_: str) -> str:
    name = table.name
    if trip.route.run == "merge":
        updates = ", ".join(f"{column} = excluded.{column}" for column in table.types if column not in table.key)
        merge = f"INSERT INTO {name} TABLE stage ON CONFLICT ({', '.join(table.key)}) DO UPDATE SET {updates}"
        return f"CREATE TEMP TABLE stage (LIKE {name}); COPY stage FROM STDIN (FORMAT {format_}); {merge}"
    key = f"; ALTER TABLE {name} ADD {table.primary_key}" if trip.source.has_keys else ""
    return f"{table.definition(POSTGRESQL_TYPES)}; COPY {name} FROM STDIN (FORMAT {format_}){key}"


def _pipe(trip: Trip, tables: list[Table]) -> str:
    # Only text can mark where one table ends and the next starts.
    format_, end = ("binary", []) if len(tables) == 1 else ("text", ["\\echo '\\\\.'"])
    reads = [part for table in tables for part in (f"COPY {table.name} TO STDOUT (FORMAT {format_})", *end)]
    source, target = trip.addresses
    return f"{_psql(source, *reads)} | {_psql(target, *(_copy_in(trip, table, format_) for table in tables))}"


def _read(trip: Trip, table: Table) -> tuple[dict, str]:
    """What a task needs, and the query by which DuckDB then reads the source."""
    kind, address = trip.route.source, trip.addresses[0]
    if kind == "postgresql":
        # With a small buffer, DuckDB parses while the server is still sending.
        options = "header=true, buffer_size=2097152, max_line_size=1000000"
        return {"pipe": _csv_out(trip, table)}, table.read_csv("PIPE", options)
    if kind == "mariadb":
        return {"connectorx": [address, f"SELECT * FROM {table.name}"]}, "FROM fetched"
    if kind == "duckdb":
        return {"before": f"ATTACH '{address}' AS source (READ_ONLY)"}, f"FROM source.{table.name}"
    return {}, trip.source.rows(table)


def _csv_out(trip: Trip, table: Table) -> str:
    return _psql(trip.addresses[0], f"COPY {table.name} TO STDOUT (FORMAT csv, HEADER)")


def _by_duckdb(trip: Trip, table: Table) -> dict:
    if (trip.route.source, trip.route.target) == ("postgresql", "csv"):
        return {"shell": f"{_csv_out(trip, table)} > {shlex.quote(trip.addresses[1])}"}
    task, query = _read(trip, table)
    if trip.route.target == "duckdb":
        return task | {"sql": f"CREATE TABLE {table.name} AS {query}"}
    return task | {"sql": f"COPY ({query}) TO '{trip.addresses[1]}'"}


def _drain(trip: Trip, table: Table) -> dict:
    if trip.route.source == "postgresql":
        return {"shell": f"{_csv_out(trip, table)} > /dev/null"}
    if trip.route.source == "sqlite":
        return {"shell": f"{shlex.join(['sqlite3', trip.addresses[0], f'SELECT * FROM {table.name}'])} > /dev/null"}
    task, query = _read(trip, table)
    return task | {"sql": f"SELECT count(COLUMNS(*)) FROM ({query})"}


def _load(trip: Trip, table: Table, reference: Postgresql | None) -> str:
    target, address = trip.target, trip.addresses[1]
    path = target.data.folder / f"{table.name}.{trip.route.target}"
    if trip.route.target == "mariadb":
        login, _, server = address.removeprefix("mysql://").partition("@")
        (user, password), (host, port) = login.split(":"), server.split("/")[0].split(":")
        client = ["mariadb", "--no-defaults", "--local-infile", f"-u{user}", f"-p{password}", f"-h{host}", f"-P{port}"]
        return shlex.join([*client, target.database.name, "-e", target.loading(table, "LOCAL")])
    if trip.route.target == "sqlite":
        if not path.exists():
            target.data.write(table, path, "(FORMAT csv, HEADER false)")
        return shlex.join(["sqlite3", address, target.definition(table), f".import --csv '{path}' {table.name}"])
    if not path.exists():
        reference.database.psql("-c", f"\\copy {table.name} TO '{path}' (FORMAT binary)")
    return f"{_psql(address, _copy_in(trip, table, 'binary'))} < {shlex.quote(str(path))}"
