from contextlib import closing, nullcontext

import pytest

from openetl_dagster.project.project import Project
from openetl_dagster.runtime.pool import pooling


@pytest.fixture(autouse=True)
def pooled(request):
    """The syncs of a test hand their connections on, as the tables of a run do. So a lock that one kept would show."""
    # A new privilege may reach only new connections.
    with nullcontext() if "test_connection" in request.node.name else pooling():
        yield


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
