"""Files that were loaded and then moved away."""

import pytest

from openetl_dagster.types.errors import AdapterError
from tests.support.workspace import file


@pytest.fixture
def inbox(folder):
    """Three files were loaded. Two are gone, and a sync has seen that."""
    folder.put({"in/first.csv": "id\n1\n", "in/second.csv": "id\n2\n"})
    folder.pipeline(cdc={})
    folder.sync()
    for name in ("first", "second"):
        folder.move(f"in/{name}.csv", f"done/{name}.csv")
    folder.put({"in/third.csv": "id\n3\n"})
    folder.sync()
    return folder


def ids(rows):
    return [row["id"] for row in rows]


def test_a_full_refresh_gives_up_their_rows_only_on_request(inbox):
    with pytest.raises(AdapterError, match=r"2 of the files.*--drop-missing"):
        inbox.sync(full_refresh=True)
    assert ids(inbox.rows) == [1, 2, 3]
    # Put back as a copy, with another time.
    inbox.put({"in/first.csv": "id\n1\n"})
    with pytest.raises(AdapterError, match="1 of the files"):
        inbox.sync(full_refresh=True)
    inbox.workspace.run("--full-refresh", "--drop-missing")
    assert ids(inbox.rows) == ids(inbox.sync(full_refresh=True)) == [1, 3]


@pytest.mark.parametrize("folder", ["disk"], indirect=True)
@pytest.mark.parametrize("cause", ["setting", "reset"])
def test_they_are_still_missed_after_all_files_were_read_again(inbox, cause):
    if cause == "setting":
        inbox.pipeline(config={"delimiter": ","}, cdc={})
    else:
        assert inbox.workspace.cli("state", "reset").status == 0
    assert ids(inbox.sync()) == [1, 2, 3]
    with pytest.raises(AdapterError, match="2 of the files"):
        inbox.sync(full_refresh=True)


def test_their_names_leave_the_state_and_one_that_returns_is_not_read(inbox):
    state = (inbox.workspace / ".out.jsonl.openetl/manifest.json").read_text()
    assert "third.csv" in state and "first.csv" not in state
    inbox.move("done/first.csv", "in/first.csv")
    assert inbox.workspace.sync().metrics.extracted_count == 0
    inbox.put({"in/second.csv": "id\n2\n4\n"})
    assert inbox.workspace.sync().metrics.extracted_count == 2
    assert ids(inbox.rows) == [1, 2, 3, 4]
    assert sorted(ids(inbox.sync(full_refresh=True))) == [1, 2, 3, 4]


def test_a_listing_forgets_the_keys_of_removed_objects_in_the_same_way(workspace, bucket):
    workspace.pipeline(bucket(prefix="in/"), file("out.jsonl"), cdc={})
    bucket.put("in/first", b"1")
    workspace.sync()
    bucket.delete("in/first")
    bucket.put("in/second", b"2")
    workspace.sync()
    assert "in/first" not in (workspace / ".out.jsonl.openetl/manifest.json").read_text()
    with pytest.raises(AdapterError, match="1 of the files"):
        workspace.sync(full_refresh=True)
    bucket.put("in/first", b"1")
    assert workspace.sync().metrics.extracted_count == 0


def test_a_full_refresh_counts_them_also_when_none_is_left(inbox):
    inbox.move("in/third.csv", "done/third.csv")
    with pytest.raises(AdapterError, match="3 of the files"):
        inbox.sync(full_refresh=True)
    assert ids(inbox.rows) == [1, 2, 3]
