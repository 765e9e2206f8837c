"""Runs that are killed, or that meet each other, in both stores."""

import signal
import subprocess
import sys
from contextlib import closing

import pyarrow as pa
import pytest

from openetl_dagster.adapters.documents import lease
from openetl_dagster.core.errors import AdapterError
from openetl_dagster.testing.rig import Rig, Store, merging, people
from tests.support.mongodb import credential, mongo
from tests.support.workspace import ROOT, file

# Runs the rig's last pipeline, and dies when it has written half of its first request.
KILLED = """
import os, pathlib, signal
from openetl_dagster.adapters.documents.staging import DocumentStaging
from tests.support.workspace import Workspace

apply = DocumentStaging._apply
def half(self, table, actions):
    apply(self, table, actions[: len(actions) // 2])
    self._store.show(table)
    os.kill(os.getpid(), signal.SIGKILL)
DocumentStaging._apply = half
workspace = Workspace(pathlib.Path(os.sys.argv[1]))
workspace.config = workspace / "contract.json"
workspace.sync()
"""
OLD, NEW = [(1, "old")], [(1, "new"), (2, "twin"), (2, "twin"), (3, "new")]


@pytest.fixture(params=[pytest.param(one, marks=pytest.mark.xdist_group(one)) for one in ("mongodb", "opensearch")])
def rig(request, workspace):
    server = request.getfixturevalue(request.param)
    if request.param == "opensearch":
        return Rig(Store(lambda name: server.connector(index=name)), workspace.folder)
    workspace.vault(mongo=credential(server))
    return Rig(Store(lambda name: mongo(table=name), {"mongo": credential(server)}), workspace.folder)


@pytest.mark.parametrize(
    ("target", "after"),
    [({"mode": "replace"}, NEW), ({"mode": "append"}, OLD + NEW), (merging(), [NEW[0], *NEW[2:]])],
    ids=["replace", "append", "upsert"],
)
def test_a_killed_run_is_made_good_by_the_next(rig, monkeypatch, target, after):
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 10**6)
    rig.write(people(*OLD), target)
    rig.parquet("given", people(*NEW))
    assert subprocess.run([sys.executable, "-c", KILLED, rig.folder], cwd=ROOT).returncode == -signal.SIGKILL
    left = rig.written()
    assert left == people(*OLD) if target.get("mode") == "replace" else left != people(*OLD)
    rig.write(people(*NEW), target)
    rig.expect(people(*after))


def test_a_lock_is_kept_while_renewed_and_lost_when_not(rig, monkeypatch):
    with rig.target() as (first, table), rig.target() as (second, _):
        assert first.try_lock(table) and not second.try_lock(table)
        first.close()
        assert second.try_lock(table)

    with rig.target() as (target, table), closing(target.connect()) as store:
        stalled, waiting = lease.Lease(store, table), lease.Lease(store, table)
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
