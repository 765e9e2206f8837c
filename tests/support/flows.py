"""Projects of inputs and outputs, written into a workspace."""

import json

from openetl_dagster.engine.request import SyncRequest
from openetl_dagster.engine.sync.run import Sync
from openetl_dagster.project.project import Project
from openetl_dagster.runtime.observer import Observer


def op(operation_type, **keys):
    return {"operation_type": operation_type, **keys}


def place(path=None, keys=None, /, **columns):
    return {**({"path": path} if path else {}), "file_schema": {"columns": columns}, **(keys or {})}


def write_project(workspace, inputs, outputs, **keys):
    workspace.config.write_text(json.dumps({"inputs": inputs, "outputs": outputs, **keys}, indent=1))


def write_flow(workspace, name, source, *operations):
    (workspace / "pipelines").mkdir(exist_ok=True)
    (workspace / f"pipelines/{name}.yaml").write_text(
        json.dumps({"source": source, "operations": operations}, indent=1)
    )


def make(workspace):
    """All pipelines and outputs in order, without Dagster."""
    project = Project.load(workspace.config)
    vault = project.open_vault()
    for plan in (plan for plans in project.plans.values() for plan in plans):
        Sync(plan, plan.source.connection(vault), plan.target.connection(vault), Observer(), SyncRequest()).run()
