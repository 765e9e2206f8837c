"""source-faker and tap-jsonl, through Dagster, into DuckDB and PostgreSQL."""

import json
import os
import re

from ruamel.yaml import YAML

from tests.support.workspace import ROOT, postgres


def into_both(workspace, page, program, **keys):
    """The example of the manual, with the program that is installed already."""
    (text,) = re.findall(rf"```yaml {page}\n(.*?)```", (ROOT / f"docs/adapters/{page}.md").read_text("utf-8"), re.S)
    example = YAML(typ="safe").load(text)
    config = example["source"]["config"]
    assert config.pop("package") in (ROOT / "scripts/servers/connectors.sh").read_text()
    example["source"] |= {"config": config | {"command": [str(program)]}, **keys}
    workspace.pipelines(example | {"id": "duck"}, example | {"id": "pg", "target": postgres("target")})


def counts(outcome):
    return [asset["extracted_count"] for asset in outcome.json["assets"]]


def test_source_faker_syncs_and_then_has_nothing_new(workspace, target, source_faker):
    into_both(workspace, "airbyte", source_faker)
    assert counts(workspace.run()) == [20, 20]
    users = "SELECT id, name, email, age, address->>'city' FROM users ORDER BY id"
    rows = workspace.duck(users)
    assert [row[0] for row in rows] == list(range(1, 21))
    assert all("@" in row[2] and row[4] for row in rows) and target.sql(users) == rows
    types = "SELECT pg_typeof(age)::text, pg_typeof(updated_at)::text, pg_typeof(address)::text FROM users LIMIT 1"
    assert target.sql(types) == [("bigint", "timestamp with time zone", "jsonb")]
    assert target.sql("SELECT conkey FROM pg_constraint WHERE conrelid = 'users'::regclass AND contype = 'p'") == [
        ([1],)
    ]

    assert counts(workspace.run("pg")) == [0]
    assert target.sql(users) == rows


def test_tap_jsonl_syncs_and_then_goes_on_from_its_bookmark(workspace, target, tap_jsonl):
    def write(name, time, *rows):
        (workspace / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        os.utime(workspace / name, (time, time))

    write("a.jsonl", 1_700_000_000, {"id": 1, "name": "Zoë", "price": 1.5}, {"id": 2, "name": "Bo", "price": 2})
    into_both(workspace, "singer", tap_jsonl, debug=True)
    assert counts(workspace.run()) == [2, 2]

    second = workspace.run("duck")
    assert counts(second) == [0] and "with bookmark value: 2023-11-14T22:13:20" in second.stderr
    select = "SELECT id, name, price FROM jsonl ORDER BY id"
    assert workspace.duck(select) == target.sql(select) == [(1, "Zoë", 1.5), (2, "Bo", 2)]

    # This release of the tap sends every file, whatever its bookmark.
    write("b.jsonl", 1_700_000_100, {"id": 2, "name": "Bob", "price": 2.25, "note": "new field"})
    workspace.pipelines(json.loads(workspace.config.read_text())["pipelines"][0])
    workspace.sync()
    assert workspace.duck("SELECT id, name, note FROM jsonl ORDER BY id") == [(1, "Zoë", None), (2, "Bob", "new field")]
