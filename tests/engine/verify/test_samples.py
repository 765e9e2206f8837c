import json

import pytest

from openetl_dagster.engine.request import SyncRequest
from openetl_dagster.engine.sync.run import Sync
from openetl_dagster.project.project import Project
from openetl_dagster.runtime.observer import Observer
from tests.support.workspace import duck, postgres


def assert_equal(workspace, counts):
    workspace.cli("discover")
    project = Project.load(workspace.config)
    for plan in (plan for plans in project.plans.values() for plan in plans):
        sides = (side.connection(project.open_vault()) for side in (plan.source, plan.target))
        Sync(plan, *sides, Observer(), SyncRequest()).run()
    outcome = workspace.cli("verify", "--json", "--debug")
    assert outcome.status == 0, outcome.stderr + outcome.stdout
    equal = {asset["key"]: asset["equal_count"] for asset in outcome.json["assets"]}
    assert equal == counts


def test_pagila_raises_no_alarm(workspace, samples, source):
    source.psql("-f", samples / "pagila/pagila-schema.sql", "-f", samples / "pagila/pagila-data.sql")
    counts = json.loads((samples / "pagila/row_counts.json").read_text())
    counts = {name.split()[0]: count for name, count in counts.items() if "payment_p" not in name}
    # Between them, these have each of its types.
    varied = ["customer", "film", "language", "payment", "staff"]
    workspace.pipelines(
        {"id": "same", "source": postgres("source", tables=["*"]), "target": postgres("target")},
        {"id": "other", "source": postgres("source", tables=varied), "target": duck()},
    )
    assert_equal(workspace, {f"same/{n}": counts[n] for n in counts} | {f"other/{n}": counts[n] for n in varied})


@pytest.mark.usefixtures("target")
def test_chinook_raises_no_alarm(workspace, samples):
    (workspace / "chinook.db").write_bytes((samples / "chinook/Chinook_Sqlite.sqlite").read_bytes())
    everything = {"adapter_id": "sqlite", "config": {"path": "chinook.db", "tables": ["*"]}}
    workspace.pipeline(everything, postgres("target"))
    counts = json.loads((samples / "chinook/row_counts.json").read_text())
    assert_equal(workspace, {f"p/{name}": count for name, count in counts.items()})
