"""A pipeline's schedule. Each tick is a sync from the watermark, so a missed one loses nothing."""

from typing import Any

import dagster as dg

from openetl_dagster.config.timing import Schedule
from openetl_dagster.orchestration.automation.wildcards import current_plans, sync_when_loaded
from openetl_dagster.orchestration.monitoring.activity import live_runs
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
        if any(_is_whole_sync(run, pipeline_id) for run in live_runs(context.instance, job.name, set())):
            return dg.SkipReason("The last sync is still running. The next tick picks up from it.")
        names = {plan.name for plan in current_plans(project, pipeline_id, context.instance, context.log)}
        # A sensor finds the new tables unsynced by itself.
        if project.has_patterns(pipeline_id) and not (sensor and sensor.enabled):
            sync_when_loaded(context.instance, pipeline_id, sorted(names - {plan.name for plan in loaded}))
        if not (plans := [plan for plan in loaded if plan.name in names]):
            return dg.SkipReason("The source has none of the assets' tables any more.")
        return dg.RunRequest(
            partition_key=current_key(plans),
            tags={SYNC_TAG: "true", **(_RETRY_TAGS if schedule.retry_on_failure else {})},
            # Named, since the job may have other assets by the time the run is made.
            asset_selection=[dg.AssetKey(plan.asset_key) for plan in plans]
            if project.has_patterns(pipeline_id)
            else None,
        )

    return dg.ScheduleDefinition(
        name=dagster_name(pipeline_id, "schedule"),
        job=job,
        cron_schedule=schedule.expression,
        execution_timezone=schedule.timezone,
        execution_fn=tick,
        default_status=dg.DefaultScheduleStatus.RUNNING if schedule.enabled else dg.DefaultScheduleStatus.STOPPED,
    )


def _is_whole_sync(run: dg.DagsterRun, pipeline_id: str) -> bool:
    """A dry run, a backfill or a run of some tables does not do a tick's work."""
    resources: Any = run.run_config.get("resources", {})
    if resources.get(dagster_name(pipeline_id, "options"), {}).get("config", {}).get("dry_run"):
        return False
    is_backfill = SYNC_TAG not in run.tags and bool(
        run.tags.keys() & {"dagster/partition", "dagster/asset_partition_range_start"}
    )
    return "dagster/schedule_name" in run.tags or not (is_backfill or run.asset_selection)
