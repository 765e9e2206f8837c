from tests.engine.verify.test_verify import PEOPLE, counts
from tests.support.targets import SOURCE, stored_rows, targets
from tests.support.workspace import postgres


def test_an_extra_key_is_deleted_as_the_target_spells_it(workspace, source, place):
    source.sql("CREATE TABLE t (id numeric PRIMARY KEY); INSERT INTO t VALUES (1.50), (2.0), ('NaN')")
    workspace.pipeline(postgres("source", table="t"), place)
    workspace.sync()
    source.sql("DELETE FROM t WHERE id = 1.5")
    assert counts(workspace, "--repair") == {"repaired": 1}
    assert workspace.duck("FROM t ORDER BY id") == [("2.0",), ("NaN",)]


def test_a_replay_does_not_undo_a_repair(workspace, place, change):
    def configure(required):
        checked = SOURCE | {"validation": {"schema": {"name": {"type": "text", "required": required}}}}
        workspace.pipeline(checked, place, cdc={"tracking_column": "seen"}, error_handling={"on_error": "quarantine"})

    change(f"{PEOPLE}; UPDATE t SET name = NULL WHERE id < 3")
    configure(required=True)
    workspace.sync()
    change("UPDATE t SET name = 'mended' WHERE id = 1")
    assert counts(workspace, "--repair") == {"rejected": 1, "repaired": 1}
    configure(required=False)
    assert workspace.cli("rejects", "replay").status == 0
    assert workspace.duck("SELECT id, name FROM t WHERE id < 3 ORDER BY id") == [(1, "mended"), (2, None)]


@targets("postgresql", "parquet")
def test_rows_that_a_target_has_lost_are_missing_and_not_pending(workspace, place, change, request):
    change(f"{PEOPLE}; UPDATE t SET seen = '2026-01-02' WHERE id > 15")
    partitions = {"every": "daily", "start": "2026-01-01"}
    workspace.pipeline(SOURCE, place, cdc={"tracking_column": "seen"}, partitions=partitions)
    workspace.sync()
    if files := sorted(workspace.folder.glob("out/t/*/*.parquet")):
        files[0].unlink()
    else:
        request.getfixturevalue("target").sql("DELETE FROM t")
    change("INSERT INTO t VALUES (21, 'new', '2026-02-01')")
    assert counts(workspace, "--repair") == {"pending": 1, "repaired": 15 if files else 20}
    workspace.sync()
    assert sorted(tuple(row.values()) for row in stored_rows(workspace)) == change("FROM t ORDER BY id")
