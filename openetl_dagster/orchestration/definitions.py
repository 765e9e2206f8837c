"""Builds Dagster definitions from a project."""

from typing import Any

import dagster as dg

from openetl_dagster.orchestration.assets import dagster_name, source_spec, sync_asset
from openetl_dagster.orchestration.io_managers import OpenETLIOManager
from openetl_dagster.orchestration.resources import OpenETLSource
from openetl_dagster.orchestration.runtime import RunListener, register
from openetl_dagster.project.project import ConfigInput, PathInput, Project


def build_definitions(config: ConfigInput, *, vault: PathInput = None) -> dg.Definitions:
    """Assets, jobs and resources for a configuration file or mapping, ready for `Definitions.merge`.

    Opens no connection and needs no secret.
    """
    project = Project.load(config, vault)
    return project_definitions(project, list(project.entries), RunListener())


def project_definitions(project: Project, pipeline_ids: list[str], listener: RunListener) -> dg.Definitions:
    name = register(project, listener)
    assets: list[dg.AssetsDefinition | dg.AssetSpec] = []
    resources: dict[str, Any] = {}
    jobs = []
    # A pipeline that reads what an earlier one writes is downstream of it.
    writers: dict[tuple[str | None, ...], dg.AssetKey] = {}
    for pipeline_id, plans in project.plans.items():
        pipeline = project.entries[pipeline_id].pipeline
        if pipeline_id in pipeline_ids and plans:
            tables = project.catalog.tables(pipeline_id, pipeline.source) or {}
            for plan in plans:
                if (upstream := writers.get(plan.source.claim)) is None:
                    assets.append(spec := source_spec(plan, tables.get(plan.source.table)))
                    upstream = spec.key
                assets.append(sync_asset(plan, upstream))
            resources[dagster_name(pipeline_id, "source")] = OpenETLSource(project=name)
            resources[dagster_name(pipeline_id, "target")] = OpenETLIOManager(project=name)
            job = dg.define_asset_job(
                dagster_name(pipeline_id, "sync"),
                [dg.AssetKey(plan.key) for plan in plans],
                description=pipeline.description,
                # A process for each table would take longer to start than most tables take to sync.
                executor_def=dg.in_process_executor,
            )
            jobs.append(job)
        writers |= {plan.target.claim: dg.AssetKey(plan.key) for plan in plans}
    return dg.Definitions(assets=assets, jobs=jobs, resources=resources)
