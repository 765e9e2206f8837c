"""One table over several connections, many tables over few, and servers that restart."""

from concurrent.futures import ThreadPoolExecutor

import dagster as dg
import pytest
from dagster._core.definitions.job_base import InMemoryJob
from dagster._core.execution.api import execute_run

from openetl_dagster import build_definitions
from openetl_dagster.runtime.observer import Observer
from openetl_dagster.types.errors import AdapterError
from tests.support.mysql import mysql
from tests.support.roles import as_new_role
from tests.support.servers import postgres_server, required, wait_until
from tests.support.workspace import Workspace, duck, postgres

ROWS = "SELECT n AS id, md5(n::text) AS note FROM generate_series(1, 20000) AS n"
READERS = {"readers": 3, "chunk_size": 1000}
SESSIONS = "SELECT sessions FROM pg_stat_database WHERE datname = current_database()"
OURS = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'openetl'"


class AfterTheFirstRows(Observer):
    def __init__(self, action):
        self._action, self.said = action, []

    def info(self, message):
        self.said.append(message)

    def progress(self, rows, expected):
        action, self._action = self._action, lambda: None
        action()


@pytest.fixture
def table(source):
    source.sql(f"CREATE TABLE t AS {ROWS}; ALTER TABLE t ADD PRIMARY KEY (id); ANALYZE t")
    return source.sql("TABLE t ORDER BY id")


@pytest.mark.parametrize("passthrough", [True, False])
def test_readers_share_one_snapshot_and_commit_as_a_whole(workspace, source, target, table, passthrough):
    workspace.pipeline(
        postgres("source", table="t"), postgres("target"), streaming=READERS | {"passthrough": passthrough}
    )
    observer = AfterTheFirstRows(lambda: source.sql("UPDATE t SET id = -id, note = 'moved' WHERE id % 7 = 0"))
    result = workspace.sync(observer)
    assert ("Reading over 3 connections." in observer.said, result.passthrough) == (True, passthrough)
    assert (target.sql("TABLE t ORDER BY id"), result.metrics.loaded_count) == (table, len(table))

    cut = f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = '{source.name}'"
    workspace.pipeline(
        postgres("source", table="t"),
        postgres("target"),
        streaming=READERS | {"passthrough": passthrough},
        error_handling={"max_retries": 0},
    )
    with pytest.raises(AdapterError):
        workspace.sync(AfterTheFirstRows(lambda: target.sql(cut)))
    assert target.sql("TABLE t ORDER BY id") == table
    workspace.sync()
    assert target.sql("TABLE t ORDER BY id") == source.sql("TABLE t ORDER BY id")
    assert target.sql("SELECT tablename FROM pg_tables WHERE tablename ~ 'openetl_(parts|stage)'") == []


@pytest.fixture
def eight_cores(monkeypatch):
    monkeypatch.setattr("pyarrow.cpu_count", lambda: 8)
    monkeypatch.setattr("openetl_dagster.engine.load.parallel.LARGE_TABLE_ROWS", 10_000)


def test_a_large_table_gets_readers_by_itself_and_still_resumes(workspace, source, target, table, eight_cores):
    class DiesLate(Observer):
        def progress(self, rows, expected):
            if rows > 15000:
                raise KeyboardInterrupt

    workspace.pipeline(postgres("source", table="t"), postgres("target"), checkpoint={"every": 4000})
    with pytest.raises(KeyboardInterrupt):
        workspace.sync(DiesLate())
    source.sql("UPDATE t SET note = 'changed' WHERE id = 1")
    expected = source.sql("TABLE t ORDER BY id")
    observer = AfterTheFirstRows(lambda: source.sql("UPDATE t SET id = -id WHERE id % 7 = 0"))
    metrics = workspace.sync(observer).metrics
    assert "Reading over 4 connections." in observer.said and 5000 < metrics.resumed_count < 15000
    assert (target.sql("TABLE t ORDER BY id"), metrics.loaded_count) == (expected, len(table))


def test_chosen_readers_keep_to_what_is_spare_and_to_the_order_of_rows(workspace, source, target, table, eight_cores):
    def readers(into=None, **keys):
        workspace.pipeline(postgres("source", table="t"), into or postgres("target"), **keys)
        workspace.sync(observer := AfterTheFirstRows(lambda: None))
        assert (workspace.duck if into else target.sql)("SELECT * FROM t ORDER BY id") == table
        return next((int(line.split()[2]) for line in observer.said if line.startswith("Reading over")), 1)

    assert readers(streaming={"readers": 1}) == readers(duck()) == 1
    assert readers(duck(), streaming={"preserve_order": False}, checkpoint={"every": 8000}) == 4
    workspace.vault(source=source, target=target.credential | {"max_connections": 3})
    assert readers() == 2
    limited = as_new_role(source, "GRANT SELECT ON t TO {role}; ALTER ROLE {role} CONNECTION LIMIT 2")
    workspace.vault(source=limited, target=target)
    assert readers(error_handling={"max_retries": 0}) == 1


@pytest.mark.xdist_group("mysql")
def test_mysql_readers_give_one_snapshot_too(workspace, mysql_database):
    mysql_database.sql("CREATE TABLE t (id int PRIMARY KEY, n int)")
    mysql_database.sql(f"INSERT INTO t VALUES {','.join(f'({n}, {n})' for n in range(1, 9001))}")
    mysql_database.sql("ANALYZE TABLE t")
    workspace.vault(mysql=mysql_database)
    workspace.pipeline(mysql(table="t"), streaming=READERS)
    observer = AfterTheFirstRows(lambda: mysql_database.sql("UPDATE t SET n = 0 WHERE id > 6000"))
    workspace.sync(observer)
    assert "Reading over 3 connections." in observer.said
    assert workspace.duck("FROM t ORDER BY id") == [(n, n) for n in range(1, 9001)]


def test_a_credential_s_cap_holds_across_runs(workspace, source, target, table):
    # The server allows one more, since a connection that has just been closed may still count.
    source.sql(f"CREATE ROLE {source.name} LOGIN PASSWORD 'a password' CONNECTION LIMIT 3; GRANT SELECT ON t TO PUBLIC")
    login = source.credential["credentials"] | {"username": source.name, "password": "a password"}
    workspace.vault(source={"type": "basic", "credentials": login, "max_connections": 2})
    spaces = [Workspace(workspace.folder) for _ in range(4)]
    for number, space in enumerate(spaces):
        space.config = workspace / f"{number}.yaml"
        space.pipeline(postgres("source", table="t"), duck(path=f"{number}.duckdb"), error_handling={"max_retries": 0})
    with ThreadPoolExecutor(4) as pool:
        assert [result.metrics.loaded_count for result in pool.map(Workspace.sync, spaces)] == [len(table)] * 4
    workspace.pipeline(postgres("source", table="t"), streaming=READERS)
    assert "needs 8 connections" in workspace.fail()


def test_many_tables_sync_in_one_command_over_few_connections(workspace, source, target):
    names = [f"t{number:03}" for number in range(20)]
    source.sql(";".join(f"CREATE TABLE {name} AS SELECT '{name}' AS name" for name in names))
    target.sql("CREATE TABLE t010 AS SELECT 'not ours' AS name")
    workspace.pipeline(postgres("source", tables=["*"]), postgres("target"))
    before = source.sql(SESSIONS)[0][0]
    outcome = workspace.cli("run", "--json")
    assert outcome.status == 1 and "t010" in outcome.stderr
    found = target.sql(" UNION ALL ".join(f"TABLE {name}" for name in names))
    assert found == [("not ours" if name == "t010" else name,) for name in names]
    wait_until(lambda: source.sql(OURS) == [(0,)])
    assert source.sql(SESSIONS)[0][0] - before < 10


def test_an_automatic_retry_does_not_append_again(workspace, source, target):
    source.sql("CREATE TABLE a AS SELECT 1 AS id; CREATE TABLE b AS SELECT 2 AS id")
    workspace.pipeline(postgres("source", tables=["a", "b"]), postgres("target") | {"mode": "append"})
    job = build_definitions(workspace.config).resolve_job_def("p_sync")
    with dg.DagsterInstance.ephemeral() as instance:
        first = job.execute_in_process(instance=instance).run_id
        for tags, rows in (({"dagster/retry_number": "1"}, 1), ({}, 2)):
            run = instance.create_run_for_job(job, tags=tags, root_run_id=first, parent_run_id=first)
            assert execute_run(InMemoryJob(job), run, instance).success
            assert target.sql("TABLE a UNION ALL TABLE b") == [(1,)] * rows + [(2,)] * rows


@pytest.fixture(scope="module")
def server():
    """One that no other test minds being restarted."""
    with required(postgres_server()) as own:
        yield own


@pytest.mark.parametrize("side", ["source", "target"])
def test_a_database_that_restarts_during_a_run(workspace, databases, table, side, server):
    moved = databases | {side: server.database()}
    if side == "source":
        moved[side].sql(f"CREATE TABLE t AS {ROWS}; ANALYZE t")
    workspace.vault(**moved)
    keys = {"checkpoint": {"every": 3000}, "error_handling": {"retry_interval": 10}}
    workspace.pipeline(postgres("source", table="t"), postgres("target"), **keys)
    warned = AfterTheFirstRows(lambda: (server.stop(), server.start()))
    warned.warning = warned.info
    workspace.sync(warned)
    assert any("Retry 1 of 3" in line for line in warned.said)
    assert moved["target"].sql("TABLE t ORDER BY id") == table
