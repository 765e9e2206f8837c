"""Every kind of target that can upsert, and a source to fill it from."""

import pytest

from openetl_dagster.engine.connections import opened_target
from openetl_dagster.engine.extract.read_back import read_table
from openetl_dagster.project.project import Project
from openetl_dagster.runtime.observer import Observer
from tests.support.mongodb import credential, mongo
from tests.support.mysql import mysql
from tests.support.workspace import duck, file, postgres

SOURCE = duck(path="source.duckdb", table="t")
_GROUPS = {"mysql": "mysql", "mongodb": "mongodb", "elasticsearch": "opensearch"}


def targets(*names):
    """Runs a test on these kinds of target, as the fixture `place`."""
    cases = [
        pytest.param(name, marks=[pytest.mark.xdist_group(_GROUPS[name])] if name in _GROUPS else []) for name in names
    ]
    return pytest.mark.parametrize("place", cases, indirect=True)


@pytest.fixture
def place(request, workspace):
    """The connector for the table `t`."""
    fixture = request.getfixturevalue
    match getattr(request, "param", "duckdb"):
        case "postgresql":
            fixture("target")
            return postgres("target", table="t")
        case "mysql":
            fixture("mysql_database")
            return mysql(table="t")
        case "duckdb":
            return duck(table="t")
        case "sqlite":
            return {"adapter_id": "sqlite", "config": {"path": "warehouse.db", "table": "t"}}
        case "s3":
            return fixture("bucket")("lake/t.parquet")
        case "mongodb":
            workspace.vault(mongo=credential(fixture("mongodb")))
            return mongo(table="t")
        case "elasticsearch":
            return fixture("opensearch").connector(index="t")
        case extension:
            return file(f"out/t.{extension}")


@pytest.fixture
def change(workspace):
    """Runs statements on SOURCE."""
    return lambda statements: workspace.duck(statements, file="source.duckdb")


def stored_rows(workspace):
    """The rows of the only pipeline's target, as dicts."""
    project = Project.load(workspace.config)
    ((plan,),) = project.plans.values()
    connection = plan.target.connection(project.open_vault())
    with opened_target(plan, connection, Observer()) as target:
        return read_table(target, plan.target.table).to_pylist()
