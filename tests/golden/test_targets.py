"""Each kind of target, as an earlier release left it."""

import json

import pytest

from tests.golden import folder, orders
from tests.golden.orders import NUMBERS, READ_AGAIN, SYNCED, counts, hashed, rejects, same_rejects, warehouse
from tests.golden.servers import kinds
from tests.support.workspace import file

GOOD = [row for row in SYNCED if row[0] not in (3, 5)]


def targets(workspace):
    pipelines = json.loads(workspace.config.read_text())["pipelines"]
    return {one["id"]: {key: value for key, value in one["target"].items() if key != "mode"} for one in pipelines}


def relax_the_rule(workspace):
    workspace.config.write_text(workspace.config.read_text().replace('"min": 0', '"min": -99'))


@kinds("postgresql", "mysql", "duckdb", "sqlite", "mongodb", "elasticsearch", "parquet", "csv", "s3")
def test_every_mode_goes_on_where_it_stopped(workspace, serve, restore, stored, kind):
    shown, tables = restore(f"target-{kind}", serve(kind)), targets(workspace)
    # A document store keeps no staged parts.
    staged = shown["staged"] or 0
    assert staged or kind in ("mongodb", "elasticsearch")
    orders.change(workspace)

    outcome = workspace.run()
    incremental = dict.fromkeys(("upserted", "appended", "versioned"), READ_AGAIN)
    assert counts(outcome, "extracted_count") == incremental | {"replaced": 100 - staged}
    assert stored(tables["replaced"]) == NUMBERS
    assert stored(tables["upserted"]) == GOOD
    assert stored(tables["appended"]) == sorted([*SYNCED, (2, "BO")])
    versions = stored(tables["versioned"], "id name _openetl_valid_to")
    assert [(id_, name) for id_, name, ended in versions if not ended] == SYNCED
    assert [(id_, name) for id_, name, ended in versions if ended] == [(2, "BO")]
    assert same_rejects(rejects(workspace), shown["rejects"])

    relax_the_rule(workspace)
    assert workspace.cli("rejects", "replay", "upserted").status == 0
    emails = map(hashed, ("ada", "bo", "cy", "di", "ed", "flo"))
    assert stored(tables["upserted"], "id name email") == [(*row, next(emails)) for row in SYNCED]


def test_a_row_moves_between_partitioned_files(workspace, serve, restore, stored):
    shown = restore("partitioned-files", serve(None))
    orders.change(workspace)
    assert workspace.run().asset["extracted_count"] == READ_AGAIN
    assert stored(file("out/t/*/data.parquet")) == GOOD
    assert sorted(path.parent.name[-2:] for path in workspace.folder.glob("out/t/*/*")) == ["01", "04", "06", "07"]
    assert same_rejects(rejects(workspace), shown["rejects"])


def test_a_checkpoint_outside_the_target_is_found(workspace, serve, restore):
    shown = restore("checkpoint-in-a-file", server := serve("postgresql"))
    assert workspace.run().asset["resumed_count"] == shown["staged"] > 0
    assert server.sql("SELECT id, name FROM t ORDER BY id") == NUMBERS


def test_every_step_and_mask_keeps_its_signature_and_its_values(workspace, serve, restore, stored):
    restore("every-step", serve(None))
    before = stored(warehouse(), "id name email prefixed nickname dotted doubled")
    orders.change(workspace)
    assert workspace.run().asset["extracted_count"] == READ_AGAIN
    after = stored(warehouse(), "id name email prefixed nickname dotted doubled")
    assert [row[:2] for row in after] == [(id_, name.lower()) for id_, name in SYNCED]
    assert after[2:5] == before[2:5]


@pytest.mark.parametrize("store", ["local", "shared"])
def test_an_api_keeps_its_token_and_position_and_gets_no_row_twice(
    workspace, serve, restore, stored, monkeypatch, store
):
    shown = restore(f"api-{store}", api := serve("api"))
    if store == "shared":
        (shared := serve("postgresql")).restore(shown["store"])
        workspace.vault(server=api)
        monkeypatch.setenv("OPENETL_STORE_URL", shared.url)
        monkeypatch.setenv("OPENETL_SHARED_FOLDER", str(workspace.folder))
    api.rows[0]["name"] = "unseen"
    api.rows[1] |= {"name": "bob", "updated_at": "2026-01-06T12:00:00Z"}
    api.rows.append(api.rows[3] | {"id": 6, "name": "flo", "updated_at": "2026-01-07T12:00:00Z"})
    folder.sqlite(workspace / "source.db", orders.CHANGES.splitlines()[-1])
    (workspace / "names.csv").write_text("name,amount\nada,1.5\nbo,2\nada,1.5\nada,1.5\n")

    assert counts(workspace.run("download", "keyed", "keyless"), "extracted_count")["download"] == READ_AGAIN
    assert stored(warehouse()) == SYNCED
    workspace.cli("run", "doubtful")
    assert sorted((path, row["name"]) for path, row in api.received) == [
        ("keyed", "FLO"),
        ("keyless", "ada"),
        ("keyless", "bo"),
    ]
    assert same_rejects(rejects(workspace), shown["rejects"])
    doubts = workspace.cli("uploads", "list", "--json").json["rows"]
    assert [(one["id"], one["row"]) for one in doubts] == [(one["id"], one["row"]) for one in shown["rows"]] != []
