"""A pipeline's schedule. Each tick is a sync from the watermark, so a missed tick loses nothing."""

from typing import Any

import dagster as dg

from openetl_dagster.config.timing import Schedule
from openetl_dagster.orchestration.activity import live_runs
from openetl_dagster.orchestration.automation.wildcards import current_plans, sync_when_loaded
from openetl_dagster.orchestration.tables.assets import dagster_name
from openetl_dagster.orchestration.tables.partitions import SYNC_TAG, current_key
from openetl_dagster.project.project import Project

_RETRY_TAGS = {
    "dagster/max_retries": "3",
    "dagster/retry_strategy": "FROM_FAILURE",
    "dagster/retry_on_asset_or_op_failure": "true",
}


def sync_schedule(project: Project, pipeline_id: str, schedule: Schedule, job: Any) -> dg.ScheduleDefinition:
    loaded, sensor = project.plans[pipeline_id], project.entries[pipeline_id].pipeline.sensor

    def tick(context: dg.ScheduleEvaluationContext) -> dg.RunRequest | dg.SkipReason:
        if any(_syncs_all_tables(run, pipeline_id) for run in live_runs(context.instance, job.name, set())):
            return dg.SkipReason("The last sync is still running. The next tick picks up from it.")
        names = {plan.name for plan in current_plans(project, pipeline_id, context.instance, context.log)}
        # A sensor finds the new tables unsynced by itself.
        if project.has_patterns(pipeline_id) and not (sensor and sensor.enabled):
            sync_when_loaded(context.instance, pipeline_id, sorted(names - {plan.name for plan in loaded}))
        if not (plans := [plan for plan in loaded if plan.name in names]):
            return dg.SkipReason("The source has none of the assets' tables any more.")
        # A wildcard's assets are listed, since the job may have other assets by the time the run starts.
        keys = [dg.AssetKey(plan.asset_key) for plan in plans] if project.has_patterns(pipeline_id) else None
        tags = {SYNC_TAG: "true", **(_RETRY_TAGS if schedule.retry_on_failure else {})}
        return dg.RunRequest(partition_key=current_key(plans), tags=tags, asset_selection=keys)

    return dg.ScheduleDefinition(
        name=dagster_name(pipeline_id, "schedule"),
        job=job,
        cron_schedule=schedule.expression,
        execution_timezone=schedule.timezone,
        execution_fn=tick,
        default_status=dg.DefaultScheduleStatus.RUNNING if schedule.enabled else dg.DefaultScheduleStatus.STOPPED,
    )


def _syncs_all_tables(run: dg.DagsterRun, pipeline_id: str) -> bool:
    """A dry run, a backfill or a run of some tables does not replace the scheduled sync."""
    resources: Any = run.run_config.get("resources", {})
    if resources.get(dagster_name(pipeline_id, "options"), {}).get("config", {}).get("dry_run"):
        return False
    has_partitions = run.tags.keys() & {"dagster/partition", "dagster/asset_partition_range_start"}
    is_backfill = has_partitions and SYNC_TAG not in run.tags
    return "dagster/schedule_name" in run.tags or not (is_backfill or run.asset_selection)
