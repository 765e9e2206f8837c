import json

import pytest

from openetl_dagster.core.metrics import Observer
from openetl_dagster.core.selection import Request
from openetl_dagster.core.sync import Sync
from openetl_dagster.project.project import Project
from tests.support.workspace import duck, file, postgres


def assert_equal(workspace, counts, pipelines):
    workspace.cli("discover")
    project = Project.load(workspace.config)
    for plan in (plan for plans in project.plans.values() for plan in plans):
        sides = (side.connection(project.open_vault()) for side in (plan.source, plan.target))
        Sync(plan, *sides, Observer(), Request()).run()
    outcome = workspace.cli("verify", "--json", "--debug")
    assert outcome.status == 0, outcome.stderr + outcome.stdout
    equal = {asset["key"]: asset["equal_count"] for asset in outcome.json["assets"]}
    assert equal == {f"{name}/{table}": count for name in pipelines for table, count in counts.items()}


def test_pagila_raises_no_alarm(workspace, samples, source):
    source.psql("-f", samples / "pagila/pagila-schema.sql", "-f", samples / "pagila/pagila-data.sql")
    counts = json.loads((samples / "pagila/row_counts.json").read_text())
    places = {"same": postgres("target"), "other": duck()}
    everything = postgres("source", tables=["*"])
    workspace.pipelines(*({"id": name, "source": everything, "target": place} for name, place in places.items()))
    assert_equal(workspace, {n.split()[0]: count for n, count in counts.items() if "payment_p" not in n}, places)


@pytest.mark.usefixtures("target")
def test_chinook_raises_no_alarm(workspace, samples):
    (workspace / "chinook.db").write_bytes((samples / "chinook/Chinook_Sqlite.sqlite").read_bytes())
    everything = {"adapter_id": "sqlite", "config": {"path": "chinook.db", "tables": ["*"]}}
    places = {"server": postgres("target"), "text": file("out/{table}.csv")}
    workspace.pipelines(*({"id": name, "source": everything, "target": place} for name, place in places.items()))
    assert_equal(workspace, json.loads((samples / "chinook/row_counts.json").read_text()), places)
