"""`deduplicate` where each run reads only some of the rows."""

import pytest

from openetl_dagster import ETL, AdapterError


@pytest.fixture
def sync(tmp_path):
    (tmp_path / "in").mkdir()

    def run(files, target=None, **options):
        for name, row in files.items():
            (tmp_path / f"in/{name}.csv").write_text(f"id,email\n{row}\n")
        out = {"adapter_id": "file", "config": {"path": str(tmp_path / "out.csv")}, **(target or {})}
        ETL.extract(tmp_path / "in").transform("deduplicate", **options).configure(cdc={}).load(out)
        return [row["id"] for row in ETL.extract(tmp_path / "out.csv").collect()]

    return run


@pytest.mark.parametrize("target", [{}, {"upsert": {"keys": ["id"]}}], ids=["append", "other key"])
def test_it_is_refused_where_a_later_sync_could_add_a_duplicate(sync, target):
    with pytest.raises(AdapterError, match=r"Set target.upsert.keys to \[email\]"):
        sync({"a": "1,x"}, target, keys=["email"])


def test_a_target_that_merges_by_its_keys_holds_no_duplicate(sync):
    target = {"upsert": {"keys": ["email"]}}
    assert sync({"a": "1,x", "b": "2,x"}, target, keys=["email"], keep="last") == [2]
    assert sync({"c": "3,x"}, target, keys=["email"], keep="last") == [3]


def test_within_a_run_it_compares_the_rows_of_all_files(sync):
    assert sync({"a": "1,x", "b": "1,x"}, within_run=True) == [1]
    assert sync({"c": "1,x"}, within_run=True) == [1, 1]
