"""From version 18, a publication makes updates and deletes fail if their replica identity has an unpublished column."""

import os
import shlex
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psycopg
import pytest

from openetl_dagster.types.errors import AdapterError
from tests.support.servers import HOST, PASSWORD, Postgres, conda_program, required, running, wait_until
from tests.support.workspace import postgres

pytestmark = [
    pytest.mark.xdist_group("postgresql18"),
    pytest.mark.skipif(os.environ.get("OPENETL_TEST_POSTGRES18") != "1", reason="needs OPENETL_TEST_POSTGRES18=1"),
]
LOG = {"method": "log"}


@contextmanager
def postgres18_server():
    *emulator, initdb = conda_program("postgresql", "bin/initdb")
    # It refuses to run as root.
    user = "nobody" if os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory(prefix="openetl-postgres18-") as folder:
        server, program = Postgres(folder, ""), Path(folder, "postgres")
        prefix, binary = Path(initdb).parents[1], Path(folder, "binary")
        code = (prefix / "bin/postgres").read_bytes()
        # The emulator crashes in the server's timer handler, so there our copy reads the timer in place of setting it.
        binary.write_bytes(code.replace(b"\0setitimer\0", b"\0getitimer\0") if emulator else code)
        # initdb starts the `postgres` that lies beside it, which needs the emulator too.
        program.write_text(f'#!/bin/sh\nexec {shlex.join([*emulator, str(binary)])} "$@"\n')
        for path in (binary, program):
            path.chmod(0o755)
        beside = shutil.copy(initdb, folder)
        if user:
            shutil.chown(folder, user)
        options = ["-D", "data", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync"]
        environment = {"LD_LIBRARY_PATH": str(prefix / "lib"), "TZ": "UTC"}
        command = [*emulator, beside, *options, "-L", str(prefix / "share")]
        subprocess.run(command, cwd=folder, user=user, env=environment, check=True, stdout=subprocess.DEVNULL)
        settings = ["-c", f"listen_addresses={HOST}", "-c", "fsync=off", "-c", "wal_level=logical"]
        command = [program, "-D", "data", "-p", str(server.port), "-k", "", *settings]
        with running(command, server.port, cwd=folder, user=user, env=environment) as process:
            try:
                wait_until(lambda: _answers(server.admin))
                yield server
            finally:
                process.send_signal(signal.SIGQUIT)
                process.wait()


def _answers(database):
    with suppress(psycopg.OperationalError):
        return database.sql("SELECT 1")


@pytest.fixture(scope="module")
def server():
    with required(postgres18_server()) as started:
        yield started


@pytest.fixture
def source(server, workspace):
    database = server.database()
    workspace.vault(source=database)
    workspace.pipeline(postgres("source", table="t"), cdc=LOG)
    return database


def refusal(workspace):
    with pytest.raises(AdapterError, match="cannot be followed yet") as raised:
        workspace.sync()
    return raised.value.message


def test_a_virtual_column_never_makes_the_applications_writes_fail(workspace, source):
    source.sql("CREATE TABLE t (id int, v int, twice int GENERATED ALWAYS AS (2 * v)); INSERT INTO t VALUES (1, 1)")
    assert "REPLICA IDENTITY FULL" not in refusal(workspace)
    source.sql("ALTER TABLE t REPLICA IDENTITY FULL")
    said = refusal(workspace)
    assert 'virtual column "twice"' in said
    source.sql("UPDATE t SET v = 2")
    source.sql(f"ALTER TABLE t ADD PRIMARY KEY (id); {said.partition('run: ')[2]}")
    workspace.sync()
    source.sql("UPDATE t SET v = 3")
    workspace.sync()
    assert workspace.duck("FROM t") == [(1, 3, 6)]


def test_a_stored_column_is_published_also_where_a_superuser_makes_the_publication(workspace, source):
    source.sql(f"""CREATE TABLE t (id int PRIMARY KEY, v int, twice int GENERATED ALWAYS AS (2 * v) STORED);
        ALTER TABLE t REPLICA IDENTITY FULL; INSERT INTO t VALUES (1, 1);
        CREATE ROLE app LOGIN REPLICATION PASSWORD '{PASSWORD}'; GRANT SELECT ON t TO app""")
    credential = source.credential
    credential["credentials"]["username"] = "app"
    workspace.vault(source=credential)
    source.sql(refusal(workspace).partition("As a superuser, run: ")[2])
    source.sql("UPDATE t SET v = 2")
    workspace.sync()

    ((name,),) = source.sql("SELECT pubname FROM pg_publication")
    source.sql(f"ALTER PUBLICATION {name} SET (publish_generated_columns = none)")
    source.sql(refusal(workspace).partition("Run: ")[2])
    source.sql("UPDATE t SET v = 3")
    workspace.sync()
    assert workspace.duck("FROM t") == [(1, 3, 6)]
