"""Rejects go to and from each target in pieces."""

import json

import pytest

from openetl_dagster.core.staging import reject_storage
from tests.support.targets import SOURCE, stored_rows, targets


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(reject_storage, "PIECE_CHARACTERS", 3000)


@targets("duckdb", "sqlite", "postgresql", "parquet", "s3")
def test_rejects_that_fill_several_pieces_are_kept_and_replayed(workspace, change, place):
    def allow(highest):
        source = {**SOURCE, "validation": {"schema": {"n": {"max": highest}}}}
        workspace.pipeline(source, place, error_handling={"on_error": "quarantine"})

    def quarantined():
        rows = [one["row"] for one in workspace.cli("rejects", "list", "--json").json["rejects"]]
        return sorted(rows, key=lambda row: int(row["n"]))

    change("CREATE TABLE t (n int PRIMARY KEY, note text); INSERT INTO t SELECT n, 'é\"' || n FROM range(20) _(n)")
    allow(0)
    workspace.sync()
    assert quarantined() == [{"n": str(n), "note": f'é"{n}'} for n in range(1, 20)]
    allow(9)
    workspace.cli("rejects", "replay")
    assert [row["n"] for row in quarantined()] == [str(n) for n in range(10, 20)]
    allow(19)
    assert workspace.cli("rejects", "replay").status == 0
    assert sorted(row["n"] for row in stored_rows(workspace)) == list(range(20))
    assert not quarantined() and not list(workspace.folder.rglob("rejects-*"))


@pytest.mark.parametrize("size", [1, 2, 7, 26, 1000])
def test_notes_are_one_json_object_that_may_be_cut_anywhere(monkeypatch, size):
    monkeypatch.setattr(reject_storage, "PIECE_CHARACTERS", size)
    rejects = {"a": '{"x": "\\"é😀\\\\"}', "b-2": "", "c": "\\"}
    notes = list(reject_storage.to_notes(rejects))
    assert "".join(notes) == json.dumps(rejects) and max(map(len, notes)) <= size
    assert dict(reject_storage.from_notes(notes)) == rejects
