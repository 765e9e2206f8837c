"""The assets of inputs, and the extra work of an output's asset."""

import dagster as dg

from openetl_dagster.core.plan import Plan
from openetl_dagster.flows.adapter import job_of
from openetl_dagster.flows.job import Job
from openetl_dagster.orchestration.activity import heartbeat
from openetl_dagster.orchestration.runtime import StepObserver, as_failure, runtime
from openetl_dagster.orchestration.tables.metadata import COLUMN_SCHEMA, declared_schema, describe, input_key


def input_specs(jobs: list[Job]) -> list[dg.AssetSpec]:
    """External assets for the inputs that no pipeline or output of this project writes."""
    inputs = {one.name: one for job in jobs for one in (*job.inputs.declared.values(), *job.reads)}
    return [
        dg.AssetSpec(
            input_key(one),
            description=one.description or describe(one.reader.source),
            group_name="inputs",
            kinds={one.reader.source.adapter.image},
            metadata={COLUMN_SCHEMA: declared_schema(one.columns)} if one.columns else {},
        )
        for one in inputs.values()
        if one.reader and not one.writer
    ]


def upstream_keys(job: Job) -> list[dg.AssetKey]:
    return list(dict.fromkeys(input_key(one) for one in job.reads if one.side))


def write_missing_flow(plan: Plan, project: str, log: dg.DagsterLogManager) -> None:
    loaded = runtime(project)
    if (job := job_of(plan)) and not job.flow_path.exists():
        with as_failure(plan, loaded.listener.finished), heartbeat(log):
            from openetl_dagster.flows.generation.writer import generate_flow

            generate_flow(job, StepObserver(log, loaded.listener))
