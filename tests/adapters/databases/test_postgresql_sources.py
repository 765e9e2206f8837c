"""A PostgreSQL source gives all its rows as they are now, whatever policies, DDL or replication do to it."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from openetl_dagster import AdapterError
from tests.support.roles import as_new_role
from tests.support.servers import HOST, standby_of, wait_until
from tests.support.workspace import postgres

CDC = {"tracking_column": "at", "lookback": 0}
KEYED = {**postgres("target", table="t"), "upsert": {"keys": ["id"]}}
READS = "GRANT SELECT ON ALL TABLES IN SCHEMA public TO {role}"
HIDES = "ALTER TABLE t ENABLE ROW LEVEL SECURITY; CREATE POLICY few ON t USING (id = 1)"


def read(name):
    return postgres("source", table="t", custom_query=name) if " " in name else postgres("source", table=name)


@pytest.mark.parametrize("name", ["t", "v", "SELECT * FROM t", "SELECT * FROM f()"])
def test_a_policy_that_may_hide_rows_is_refused(workspace, source, target, name):
    source.sql(
        "CREATE TABLE t (id int PRIMARY KEY) PARTITION BY RANGE (id); CREATE TABLE p PARTITION OF t DEFAULT; "
        "INSERT INTO t VALUES (1), (2); CREATE VIEW v WITH (security_invoker) AS TABLE t; "
        "CREATE FUNCTION f() RETURNS SETOF t LANGUAGE plpgsql AS 'BEGIN RETURN QUERY TABLE t; END'"
    )
    workspace.vault(source=as_new_role(source, READS), target=target)
    workspace.pipeline(read(name), postgres("target", table="t"))
    workspace.sync()
    source.sql(HIDES)
    with pytest.raises(AdapterError, match=r'row-level security policy for table "t".*row_security: true'):
        workspace.sync()
    assert target.sql("TABLE t ORDER BY id") == [(1,), (2,)]


def test_a_policy_is_refused_under_the_log_too(workspace, source, target):
    source.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1), (2)")
    owns = f"ALTER ROLE {{role}} REPLICATION; GRANT CREATE ON DATABASE {source.name} TO {{role}}; "
    workspace.vault(source=as_new_role(source, owns + "ALTER TABLE t OWNER TO {role}"), target=target)
    workspace.pipeline(read("t"), postgres("target"), cdc={"method": "log"})
    here = "WHERE database = current_database()"
    try:
        workspace.sync()
        source.sql(f"{HIDES}; ALTER TABLE t FORCE ROW LEVEL SECURITY; INSERT INTO t VALUES (3)")
        with pytest.raises(AdapterError, match="row-level security"):
            workspace.sync()
        source.sql("ALTER TABLE t NO FORCE ROW LEVEL SECURITY")
        workspace.sync()
    finally:
        source.sql("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots " + here)
    assert target.sql("TABLE t ORDER BY id") == [(1,), (2,), (3,)]


def test_with_row_security_the_visible_rows_are_meant(workspace, source, target):
    source.sql(f"CREATE TABLE t (id int PRIMARY KEY, at int); INSERT INTO t VALUES (1, 9), (2, 1); {HIDES}")
    workspace.vault(source=as_new_role(source, READS), target=target)
    workspace.pipeline(postgres("source", table="t", row_security=True), KEYED, cdc=CDC)
    workspace.sync()
    assert target.sql("SELECT id FROM t") == [(1,)]
    source.sql("ALTER POLICY few ON t USING (true)")
    workspace.sync()
    assert target.sql("SELECT id FROM t ORDER BY id") == [(1,), (2,)]


def test_verify_and_copy_refuse_a_policy_too(workspace, source, target):
    source.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)")
    workspace.vault(source=(entry := as_new_role(source, READS)), target=target)
    workspace.pipeline(read("t"), postgres("target"))
    workspace.sync()
    source.sql(f"INSERT INTO t VALUES (2); {HIDES}")
    login = entry["credentials"]
    password = "".join(f"%{byte:02x}" for byte in login["password"].encode())
    url = f"postgresql://{login['username']}:{password}@{HOST}:{login['port']}/{source.name}"
    for outcome in (workspace.cli("verify"), workspace.cli("copy", url, "t.csv", "--table", "t")):
        assert outcome.status != 0 and "row-level security" in outcome.stdout + outcome.stderr


REFILL = "TRUNCATE t; INSERT INTO t VALUES (3)"


@pytest.mark.parametrize(
    ("name", "change", "passthrough"),
    [
        ("v", REFILL, True),
        ("t", REFILL, False),
        ("SELECT * FROM t", "ALTER TABLE t ALTER id TYPE int USING id + 2", False),
        ("SELECT * FROM t", "INSERT INTO u VALUES (3); ALTER TABLE t RENAME TO old; ALTER TABLE u RENAME TO t", True),
        ("SELECT * FROM f()", REFILL, True),
        ("SELECT * FROM f()", REFILL, False),
    ],
)
def test_a_table_that_is_being_refilled_is_never_read_as_empty(workspace, source, target, name, change, passthrough):
    source.sql(
        "CREATE TABLE t AS SELECT 1 AS id; CREATE TABLE u (id int); "
        "CREATE FUNCTION f() RETURNS TABLE (id int) STABLE LANGUAGE plpgsql AS 'BEGIN RETURN QUERY TABLE t; END'; "
        + "CREATE VIEW v AS TABLE t"
        * (name == "v")
    )
    grants = "GRANT SELECT (id) ON t, u TO {role}; " + "GRANT SELECT ON v TO {role}" * (name == "v")
    workspace.vault(source=as_new_role(source, grants), target=target)
    settings = {"streaming": {"passthrough": passthrough}, "error_handling": {"retry_interval": 1}}
    workspace.pipeline(read(name), postgres("target", table="t"), **settings)
    # The run describes the source and then waits for the target, so the change begins just before the snapshot.
    with ThreadPoolExecutor() as pool, target.connect() as gate, source.connect(autocommit=False) as writer:
        gate.execute("""SELECT pg_advisory_lock(hashtextextended('openetl "public"."t"', 0))""")
        run = pool.submit(workspace.sync)
        wait_until(lambda: target.sql("SELECT 1 FROM pg_stat_activity WHERE query LIKE 'SELECT pg_try_adv%'"), 20)
        writer.execute(change)
        gate.close()
        wait_until(lambda: run.done() or source.sql("SELECT 1 FROM pg_locks WHERE NOT granted"))
        writer.commit()
        run.result()
    assert target.sql("TABLE t") == [(3,)]


PLAIN = (
    "CREATE TYPE mood AS ENUM ('ok'); CREATE TABLE t (id int, at int, m mood DEFAULT 'ok', x int); "
    "INSERT INTO t (id, at, x) VALUES (1, 1, 1), (2, 9, 2)"
)
VIEW = (
    f"{PLAIN}; CREATE FUNCTION f(int) RETURNS int LANGUAGE sql AS 'SELECT $1'; "
    "CREATE VIEW v AS SELECT id, at, f(x) FROM t"
)
PARTITIONED = (
    "CREATE TABLE t (id int, at int, x int) PARTITION BY LIST (id); "
    "CREATE TABLE p PARTITION OF t FOR VALUES IN (1, 2); "
    "INSERT INTO t VALUES (1, 1, 1), (2, 9, 2); CREATE TABLE q AS SELECT 3 AS id, 1 AS at, 3 AS x"
)
ATTACH = "ALTER TABLE t ATTACH PARTITION {} FOR VALUES IN (3)"
ADD_AGAIN = "ALTER TABLE t DROP x; ALTER TABLE t ADD x int DEFAULT 7"
CHANGES = {
    "column added again": ("t", PLAIN, ADD_AGAIN),
    "rewritten": ("t", PLAIN, "ALTER TABLE t ALTER x TYPE int USING x * 100"),
    "swapped": (
        "t",
        PLAIN,
        "CREATE TABLE u AS SELECT id, at, m, -x AS x FROM t; DROP TABLE t; ALTER TABLE u RENAME TO t",
    ),
    "label renamed": ("t", PLAIN, "ALTER TYPE mood RENAME VALUE 'ok' TO 'fine'"),
    "view redefined": ("v", VIEW, "CREATE OR REPLACE VIEW v AS SELECT id, at, -x AS f FROM t"),
    "function redefined": ("v", VIEW, "CREATE OR REPLACE FUNCTION f(int) RETURNS int LANGUAGE sql AS 'SELECT -$1'"),
    "column under a query": ("SELECT id, at, x FROM t", PLAIN, ADD_AGAIN),
    "column under a query on a partition": ("SELECT id, at, x FROM p", PARTITIONED, ADD_AGAIN),
    "label under a query": ("SELECT id, at, m::text FROM t", PLAIN, "ALTER TYPE mood RENAME VALUE 'ok' TO 'fine'"),
    "partition attached": ("t", PARTITIONED, ATTACH.format("q")),
    "partition filled and attached": ("t", PARTITIONED, f"CREATE TABLE r AS TABLE q; {ATTACH.format('r')}"),
    "partition detached and changed": (
        "t",
        PARTITIONED,
        "ALTER TABLE t DETACH PARTITION p; UPDATE p SET x = 0; ALTER TABLE t ATTACH PARTITION p FOR VALUES IN (1, 2)",
    ),
}


@pytest.mark.parametrize(("name", "setup", "change"), CHANGES.values(), ids=CHANGES)
def test_ddl_that_changes_values_has_the_table_read_again(workspace, source, target, name, setup, change):
    source.sql(setup)
    workspace.pipeline(read(name), KEYED, cdc=CDC)
    workspace.sync()
    source.sql(change)
    workspace.sync()
    relation = f"({name})" if " " in name else name
    assert target.sql("TABLE t ORDER BY id") == source.sql(f"SELECT * FROM {relation} AS r ORDER BY id")
    assert workspace.sync().metrics.extracted_count == 0


def test_everyday_ddl_has_nothing_read_again(workspace, source, target):
    source.sql(PARTITIONED)
    workspace.pipeline(read("t"), KEYED, cdc=CDC)
    workspace.sync()
    for change in (
        "CREATE INDEX ON t (at); GRANT SELECT ON t TO PUBLIC; ALTER TABLE t ALTER x SET DEFAULT 1; ANALYZE t",
        "CREATE TABLE s PARTITION OF t FOR VALUES IN (4)",
        f"CREATE TABLE r (LIKE t); {ATTACH.format('r')}",
        "INSERT INTO t VALUES (3, 0, 0), (4, 0, 0)",
        "DROP TABLE r, s",
    ):
        source.sql(change)
        assert workspace.sync().metrics.extracted_count == 0, change


def test_a_wildcard_passes_over_the_tables_of_an_extension(workspace, source, target):
    source.sql("CREATE TABLE t (id int); CREATE TABLE ref (id int); ALTER EXTENSION plpgsql ADD TABLE ref")
    workspace.pipeline(postgres("source", tables=["*"]), postgres("target"))
    workspace.run()
    assert target.sql("SELECT to_regclass('t')::text, to_regclass('ref')") == [("t", None)]


def test_a_wildcard_takes_an_inheriting_table_that_has_columns_of_its_own(workspace, source, target):
    source.sql(
        "CREATE TABLE t (id int); CREATE TABLE same () INHERITS (t); CREATE TABLE wider (x int) INHERITS (t); "
        "INSERT INTO wider VALUES (1, 2)"
    )
    workspace.pipeline(postgres("source", tables=["*"]), postgres("target"))
    workspace.run()
    assert target.sql("SELECT *, to_regclass('same') FROM wider") == [(1, 2, None)]


def test_as_text_must_name_a_column(workspace, source):
    source.sql("CREATE TABLE t (amount numeric(9, 2))")
    workspace.pipeline(postgres("source", table="t", as_text=["amuont"]), postgres("target"))
    with pytest.raises(AdapterError, match=r"config\.as_text.*amuont"):
        workspace.sync()


@pytest.fixture
def no_wait_for_writers(monkeypatch):
    monkeypatch.setattr("openetl_dagster.adapters.strategies.watermark._WAIT_FOR_WRITERS_SECONDS", 0)


def test_a_late_commit_of_another_user_that_had_not_written_yet_arrives(workspace, source, target, no_wait_for_writers):
    source.sql("CREATE TABLE t (id int, at timestamptz DEFAULT now())")
    workspace.vault(source=as_new_role(source, READS), target=target)
    workspace.pipeline(read("t"), KEYED, cdc=CDC)
    with source.connect(autocommit=False) as late:
        late.execute("SELECT 1")
        source.sql("INSERT INTO t VALUES (1)")
        workspace.sync()
        late.execute("INSERT INTO t VALUES (2)")
    workspace.sync()
    assert target.sql("SELECT id FROM t ORDER BY id") == [(1,), (2,)]


@pytest.fixture
def standby(source):
    with standby_of(source) as database:
        yield database


def test_late_commits_arrive_through_a_standby(workspace, source, target, standby, no_wait_for_writers):
    def sync():
        ((written,),) = source.sql("SELECT pg_current_wal_flush_lsn()")
        wait_until(lambda: standby.sql("SELECT pg_last_wal_replay_lsn() >= %s", [written]) == [(True,)])
        return workspace.sync().metrics.extracted_count

    source.sql("CREATE TABLE t (id int, at int); INSERT INTO t VALUES (1, 10)")
    workspace.vault(source=standby, target=target)
    workspace.pipeline(read("t"), KEYED, cdc=CDC)
    with source.connect(autocommit=False) as first, source.connect(autocommit=False) as second:
        # Nothing commits after these two have written, so the standby's snapshot does not show them.
        first.execute("INSERT INTO t VALUES (2, 2)")
        second.execute("INSERT INTO t VALUES (3, 3)")
        sync()
        first.commit()
        sync()
        source.sql("INSERT INTO t VALUES (4, 20)")
        sync()
    sync()
    assert target.sql("TABLE t ORDER BY id") == [(1, 10), (2, 2), (3, 3), (4, 20)]
    assert sync() <= 2
