from contextlib import closing

import pytest

from openetl_dagster.project.project import Project


@pytest.fixture
def probes(workspace):
    """Gives what the sensor sees, by table."""

    def probe(plan, vault):
        with closing(plan.source.adapter.open_source(plan.source.connection(vault))) as source:
            return source.probe(plan.source.table)

    def look():
        project = Project.load(workspace.config)
        return {plan.name: probe(plan, project.open_vault()) for plan in project.plans["p"]}

    return look
