"""Runs that are killed, or that meet each other, in both stores."""

import os
import signal
import subprocess
import sys
import tempfile
from contextlib import closing

import pyarrow as pa
import pytest

from openetl_dagster.adapters.documents.changes import PlannedChanges
from openetl_dagster.adapters.documents.target import DocumentLease
from openetl_dagster.runtime import lease
from openetl_dagster.runtime.disk import scratch
from openetl_dagster.testing.rig import Rig, Store, merging, people
from openetl_dagster.types.errors import AdapterError
from tests.support.mongodb import credential, mongo
from tests.support.workspace import ROOT, file

OLD, NEW = [(1, "old")], [(1, "new"), (2, "twin"), (2, "twin"), (3, "new")]


@pytest.fixture(params=[pytest.param(one, marks=pytest.mark.xdist_group(one)) for one in ("mongodb", "opensearch")])
def rig(request, workspace):
    server = request.getfixturevalue(request.param)
    if request.param == "opensearch":
        return Rig(Store(lambda name: server.connector(index=name)), workspace.folder)
    workspace.vault(mongo=credential(server))
    return Rig(Store(lambda name: mongo(table=name), {"mongo": credential(server)}), workspace.folder)


@pytest.fixture(scope="session")
def killer(tmp_path_factory):
    """The process, and its temporary folder."""
    folder, command = tmp_path_factory.mktemp("killed"), [sys.executable, "-m", "tests.adapters.documents.killer"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, env={**os.environ, "TMPDIR": str(folder)}, **pipes) as process:
        yield process, folder


@pytest.mark.parametrize(
    ("target", "after"),
    [({"mode": "replace"}, NEW), ({"mode": "append"}, OLD + NEW), (merging(), [NEW[0], *NEW[2:]])],
    ids=["replace", "append", "upsert"],
)
def test_a_killed_run_is_made_good_by_the_next(rig, killer, monkeypatch, target, after):
    process, folder = killer
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 10**6)
    rig.write(people(*OLD), target)
    rig.parquet("given", people(*NEW))
    print(rig.folder, file=process.stdin, flush=True)
    assert int(process.stdout.readline()) == -signal.SIGKILL
    left = rig.written()
    assert left == people(*OLD) if target.get("mode") == "replace" else left != people(*OLD)
    # A process looks for abandoned folders once, and the next run would be a new process.
    scratch._sweep.cache_clear()
    rig.write(people(*NEW), target)
    rig.expect(people(*after))
    assert [path for path in folder.rglob("*") if path.is_file()] == []


def test_a_lock_is_kept_while_renewed_and_lost_when_not(rig, monkeypatch):
    with rig.target() as (first, table), rig.target() as (second, _):
        assert first.try_lock(table) and not second.try_lock(table)
        first.close()
        assert second.try_lock(table)

    with rig.target() as (target, table), closing(target.connect()) as store:
        stalled, waiting = DocumentLease(store, table), DocumentLease(store, table)
        assert stalled.try_acquire() and not waiting.try_acquire()
        monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0)
        stalled.confirm()
        monkeypatch.setattr(lease, "EXPIRY_SECONDS", 1e-9)
        assert not waiting.try_acquire(), "it was renewed since the last look"
        assert waiting.try_acquire()
        with pytest.raises(AdapterError, match="took over"):
            stalled.confirm()
        waiting.release()
        stalled.release()


def test_rows_that_a_step_no_longer_gives_leave_the_table(rig):
    for tags in (["a", "b"], ["b", "c"]):
        rows = pa.table({"id": [1], "tags": [tags]})
        steps = {"transform": [{"type": "explode", "options": {"field": "tags"}}]}
        rig.write(rows, steps | {"upsert": {"keys": ["id", "tags"]}})
    rig.expect(pa.table({"id": [1, 1], "tags": ["b", "c"]}))


def test_a_files_key_keeps_its_spelling_where_the_store_holds_text(rig, workspace):
    rig.write(pa.table({"id": ["1.10", "x"], "name": ["old", "old"]}), merging())
    (workspace / "more.csv").write_text("id,name\n1.10,new\n2.125,new\n")
    rig.sync(file("more.csv"), rig.place | merging())
    rig.expect(pa.table({"id": ["1.10", "2.125", "x"], "name": ["new", "new", "old"]}))


def test_a_files_key_keeps_its_spelling_in_a_table_that_is_not_ours(rig, workspace, request):
    old = {"id": "1.10", "name": "old"}
    if (kind := request.node.callspec.params["rig"]) == "mongodb":
        request.getfixturevalue(kind)[rig.name].insert_one(old)
    else:
        request.getfixturevalue(kind).put(rig.name, {"theirs": old})
    (workspace / "more.csv").write_text("id,name\n1.10,new\n2.125,new\n")
    rig.sync(file("more.csv"), rig.place | merging())
    assert rig.written().select(["id", "name"]).sort_by("id").to_pydict() == {
        "id": ["1.10", "2.125"],
        "name": ["new"] * 2,
    }


def test_a_history_has_no_false_or_overlapping_versions(rig, monkeypatch):
    class DiedError(BaseException):
        pass

    def die_once_written(merge):
        yield from writes(merge)
        raise DiedError

    history, writes = merging() | {"mode": "history"}, PlannedChanges.writes
    rig.write(people((1, "old"), (2, "same")), history)
    with monkeypatch.context() as patch, pytest.raises(DiedError):
        patch.setattr(PlannedChanges, "writes", die_once_written)
        rig.write(people((1, "new"), (2, "same")), history)
    # The next run does not bring the row that was changed, and has a new column with no values.
    rig.write(people((2, "same")).append_column("extra", pa.array([None], pa.string())), history)
    versions = {row["name"]: row for row in rig.written().to_pylist()}
    assert len(rig.written()) == 3 and versions["same"]["_openetl_valid_to"] is None
    assert versions["old"]["_openetl_valid_to"] == versions["new"]["_openetl_valid_from"]
