"""The corners of the Singer specification."""

import json

import pytest

from openetl_dagster.types.errors import AdapterError
from tests.support.connectors import PEOPLE, scripted

SCHEMA = {"type": "SCHEMA", "stream": "people", "schema": {"properties": PEOPLE}, "key_properties": ["id"]}


def offer(script, **notes):
    fields = [{"breadcrumb": ["properties", "name"], "metadata": {"selected-by-default": False}}]
    ours = {"tap_stream_id": "t", "stream": "people", "metadata": [{"breadcrumb": [], "metadata": notes}, *fields]}
    catalog = {"streams": [ours | {"schema": {"properties": PEOPLE}}, {"tap_stream_id": "other", "schema": {}}]}
    script.on("discover", {"raw": "INFO starting\n" + json.dumps(catalog, indent=2)})


def row(id_, name, **more):
    return {"type": "RECORD", "stream": "people", "record": {"id": id_, "name": name, "seen": 1, **more}}


def mark(value):
    return {"type": "STATE", "value": {"bookmarks": {"t": value}}}


def people(workspace):
    return workspace.duck("SELECT id, name FROM t ORDER BY id")


def test_one_stream_is_selected_and_its_state_commits_with_the_rows_before_it(workspace, script):
    offer(script, **{"valid-replication-keys": ["seen"]})
    workspace.pipeline(scripted("singer"), cdc={})
    script.reads(SCHEMA, row(1, "Ada"), row(2, "Bo"), mark(1), row(3, "Cy"), {"stderr": "CRITICAL lost"}, {"exit": 1})
    with pytest.raises(AdapterError, match="exited with 1: CRITICAL lost"):
        workspace.sync()
    assert people(workspace) == [(1, "Ada"), (2, "Bo")]
    ours, other = ([one["metadata"] for one in entry["metadata"]] for entry in script.last["catalog"]["streams"])
    assert [one["selected"] for one in (*ours, *other)] == [True, True, False]
    assert (ours[0]["replication-method"], ours[0]["replication-key"]) == ("INCREMENTAL", "seen")

    in_small_letters = row(1, "Ada L") | {"type": "record"}
    script.reads(SCHEMA, in_small_letters, row(2, None, _sdc_deleted_at="2026-01-01T00:00:00Z"), mark(2))
    workspace.sync()
    assert script.last["state"] == mark(1)["value"] and people(workspace) == [(1, "Ada L")]


def test_a_full_table_gets_no_state_and_a_new_version_replaces_the_old(workspace, script):
    offer(script)
    workspace.pipeline(scripted("singer", catalog_option="--properties"), cdc={})
    for rows in ([row(1, "Ada"), row(2, "Bo")], [row(2, "Bob")]):
        script.reads(SCHEMA, *rows, {"type": "ACTIVATE_VERSION", "stream": "people", "version": len(rows)}, mark(1))
        workspace.sync()
    assert "properties" in script.last and "state" not in script.last
    assert people(workspace) == [(2, "Bob")]


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([mark(1)], "catalog_option"),
        ([SCHEMA, {"type": "BATCH", "stream": "people", "manifest": []}], "batch_config"),
        ([SCHEMA, row(1, "Ada") | {"stream": "alias"}], 'records of "alias"'),
    ],
)
def test_rows_that_do_not_come_as_records_never_empty_the_table(workspace, script, steps, message):
    offer(script)
    workspace.pipeline(scripted("singer"))
    script.reads(SCHEMA, row(1, "Ada"))
    workspace.sync()
    script.reads(*steps)
    with pytest.raises(AdapterError, match=message):
        workspace.sync()
    assert people(workspace) == [(1, "Ada")]
