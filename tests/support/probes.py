"""What a sensor would see, without Dagster."""

from contextlib import closing

from openetl_dagster.project.project import Project


def probe(workspace):
    project = Project.load(workspace.config)
    ((plan,),) = project.plans.values()
    with closing(plan.source.adapter.open_source(plan.source.connection(project.open_vault()))) as source:
        return source.probe(plan.source.table)
