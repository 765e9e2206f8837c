"""A large table is keyed while it is loaded, and replaced by a rename wherever nobody can tell."""

from contextlib import closing

import pytest

from openetl_dagster.adapters.databases.mysql import transactions
from openetl_dagster.adapters.databases.mysql.writing import stage_table, swap
from openetl_dagster.runtime.observer import Observer
from openetl_dagster.types.errors import AdapterError
from tests.adapters.databases.test_mysql import DiedError, db
from tests.adapters.databases.test_mysql_changes import log_in
from tests.support.mysql import IS_MYSQL, mysql
from tests.support.servers import PASSWORD

__all__ = ["db"]
pytestmark = pytest.mark.xdist_group("mysql")
COPYING_SETTINGS = swap.COPYING_SETTINGS
OLD, NEW = [(1, 1), (2, 2), (3, 3)], [(2, 7), (3, 8), (4, 9)]


@pytest.fixture(autouse=True)
def _source(workspace, db, monkeypatch):
    monkeypatch.setattr(stage_table, "MANY_ROWS", 2)
    # The server that all tests share has a binlog.
    monkeypatch.setattr(swap, "COPYING_SETTINGS", COPYING_SETTINGS[1:])
    monkeypatch.setattr(swap, "WAIT_SECONDS", 0.05)
    db.sql("CREATE TABLE s (id int PRIMARY KEY, v int); INSERT INTO s VALUES (1, 1), (2, 2), (3, 3)")
    workspace.pipeline(mysql(table="s"), mysql(table="t"))


def loaded_once(workspace, db, attach="DO 1"):
    workspace.sync()
    db.sql(f"DELETE FROM s; INSERT INTO s VALUES (2, 7), (3, 8), (4, 9); {attach}")


def is_swapped(workspace, db):
    """Replaces the table, and checks what must hold either way."""
    numbered = f"information_schema.innodb_{'sys_' * (not IS_MYSQL)}tables WHERE name = '{db.name}/t'"
    before, tables = db.sql(f"SELECT table_id FROM {numbered}"), db.tables()
    definition = db.sql("SHOW CREATE TABLE t")[0][1].partition("openetl:")[0]
    assert workspace.sync().metrics.loaded_count == 3
    assert db.sql("SELECT id, v FROM t ORDER BY id") == NEW and db.tables() == tables
    assert db.sql("SHOW CREATE TABLE t")[0][1].partition("openetl:")[0] == definition
    ((comment,),) = db.sql(
        "SELECT table_comment FROM information_schema.tables WHERE table_schema = %s AND table_name = 't'", [db.name]
    )
    assert db.sql("SELECT pipeline, incarnation FROM _openetl_state") == [("p", comment.partition("openetl:")[2])]
    return db.sql(f"SELECT table_id FROM {numbered}") != before


def test_views_grants_indexes_and_the_comment_survive_a_swap(workspace, db):
    loaded_once(
        workspace,
        db,
        f"""CREATE VIEW w AS SELECT * FROM t; ALTER TABLE t ADD KEY both_ (v DESC, id), ADD UNIQUE KEY one (v);
        CREATE USER {db.name}@localhost; GRANT SELECT ON t TO {db.name}@localhost""",
    )
    ((table_id,),) = db.sql("SELECT incarnation FROM _openetl_state")
    db.sql(f"ALTER TABLE t COMMENT 'it''s ours openetl:{table_id}'")
    assert is_swapped(workspace, db)
    assert db.sql("SELECT * FROM w ORDER BY id") == NEW
    assert any(".`t` TO" in grant for (grant,) in db.sql(f"SHOW GRANTS FOR {db.name}@localhost"))
    db.sql("UPDATE s SET v = 0")
    with pytest.raises(AdapterError, match="unique key"):
        workspace.sync()
    assert db.sql("SELECT * FROM t ORDER BY id") == NEW


@pytest.mark.parametrize(
    "attach",
    [
        "CREATE TRIGGER noted BEFORE INSERT ON t FOR EACH ROW SET @seen = 1",
        "CREATE TABLE child (id int, FOREIGN KEY (id) REFERENCES t (id)); INSERT INTO child VALUES (2)",
        "DELETE FROM t WHERE id = 1; ALTER TABLE t ADD FOREIGN KEY (id) REFERENCES s (id)",
        "ALTER TABLE t ADD CHECK (v > 0)",
        "ALTER TABLE t ALTER v SET DEFAULT 5",
        "ALTER TABLE t ADD KEY `odd name` (v)",
    ],
)
def test_a_table_with_more_attached_keeps_its_place(workspace, db, attach):
    loaded_once(workspace, db, attach)
    assert not is_swapped(workspace, db)


def test_readers_of_the_binlog_get_the_rows(workspace, db, monkeypatch):
    monkeypatch.setattr(swap, "COPYING_SETTINGS", COPYING_SETTINGS)
    loaded_once(workspace, db)
    assert not is_swapped(workspace, db)


@pytest.mark.parametrize("trigger, process", [(True, True), (False, True), (True, False)])
def test_a_swap_needs_the_rights_to_see_what_is_attached(workspace, db, trigger, process):
    user, rights = f"{db.name}@localhost", "SELECT, INSERT, UPDATE, DELETE, CREATE, ALTER, DROP" + ", TRIGGER" * trigger
    loaded_once(
        workspace, db, f"CREATE USER {user} IDENTIFIED BY '{PASSWORD}'; GRANT {rights} ON {db.name}.* TO {user}"
    )
    db.sql(f"GRANT {'PROCESS' if process else 'USAGE'} ON *.* TO {user}")
    log_in(workspace, db, username=db.name)
    assert is_swapped(workspace, db) == (trigger and process)


@pytest.mark.parametrize("list_is_stale", [False, True])
def test_an_older_snapshot_keeps_all_old_rows(workspace, db, monkeypatch, list_is_stale):
    loaded_once(workspace, db)
    with closing(db.connect()) as reader, reader.cursor() as cursor:
        if list_is_stale:
            look = transactions._look
            cursor.execute(watch := "SELECT * FROM information_schema.innodb_trx")
            # The list is read just before each of our looks, and is renewed for none of them.
            monkeypatch.setattr(transactions, "_look", lambda client: (cursor.execute(watch), look(client))[1])
            monkeypatch.setattr(transactions, "_TRIES", 1)
        cursor.execute("START TRANSACTION WITH CONSISTENT SNAPSHOT")
        assert not is_swapped(workspace, db)
        cursor.execute("SELECT * FROM t")
        assert list(cursor) == OLD


def test_a_reader_that_comes_just_before_the_rename_is_not_waited_for(workspace, db, monkeypatch):
    loaded_once(workspace, db)
    with closing(db.connect()) as reader, reader.cursor() as cursor:
        monkeypatch.setattr(swap, "outwait_snapshots", lambda _: not cursor.execute("BEGIN; SELECT 1 FROM t"))
        assert not is_swapped(workspace, db)
        cursor.execute("SELECT * FROM t")
        assert list(cursor) == OLD


@pytest.mark.parametrize(
    "attach, undo",
    [
        ("CREATE TRIGGER late BEFORE INSERT ON t FOR EACH ROW SET @seen = 1", "DROP TRIGGER late"),
        ("ALTER TABLE t ADD KEY late (v)", "ALTER TABLE t DROP KEY late"),
        ("ALTER TABLE t ADD late int FIRST", "ALTER TABLE t DROP late"),
    ],
)
def test_what_is_attached_while_the_swap_waits_is_kept(workspace, db, monkeypatch, attach, undo):
    loaded_once(workspace, db)
    monkeypatch.setattr(swap, "outwait_snapshots", lambda _: not db.sql(attach))
    workspace.sync()
    assert db.sql(f"{undo}; SELECT * FROM t ORDER BY id") == NEW


def test_an_early_key_does_not_outlive_its_load(workspace, db):
    class Dies(Observer):
        def progress(self, rows, expected):
            if rows > 4:
                raise DiedError

    db.sql("INSERT INTO s VALUES (4, 4), (5, 5), (6, 6), (7, 7); ANALYZE TABLE s")
    workspace.pipeline(mysql(table="s"), mysql(table="t"), checkpoint={"every": 4})
    with pytest.raises(DiedError):
        workspace.sync(Dies())
    (stage,) = (name for name in db.tables() if name.startswith("_openetl_parts"))
    assert [row[2] for row in db.sql(f"SHOW KEYS FROM {stage}")] == ["PRIMARY"]
    workspace.pipeline(mysql(table="s"), mysql(table="t") | {"mode": "append"}, checkpoint={"every": 4})
    workspace.sync()
    assert db.sql("SHOW KEYS FROM t") == [] and db.sql("INSERT INTO t () VALUES (); SELECT count(*) FROM t") == [(8,)]
