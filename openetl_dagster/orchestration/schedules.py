"""A pipeline's schedule. Each tick is a sync from the watermark, so a missed one loses nothing."""

from typing import Any

import dagster as dg

from openetl_dagster.config.timing import Schedule
from openetl_dagster.core.plan import Plan
from openetl_dagster.orchestration.activity import is_busy
from openetl_dagster.orchestration.assets import dagster_name
from openetl_dagster.orchestration.partitions import SYNC_TAG, current_key

_RETRY_TAGS = {
    "dagster/max_retries": "3",
    "dagster/retry_strategy": "FROM_FAILURE",
    "dagster/retry_on_asset_or_op_failure": "true",
}


def sync_schedule(job: Any, pipeline_id: str, schedule: Schedule, plans: list[Plan]) -> dg.ScheduleDefinition:
    def tick(context: dg.ScheduleEvaluationContext) -> dg.RunRequest | dg.SkipReason:
        if is_busy(context.instance, job.name, set()):
            return dg.SkipReason("The last sync is still running. The next tick picks up from it.")
        tags = {SYNC_TAG: "true", **(_RETRY_TAGS if schedule.retry_on_failure else {})}
        return dg.RunRequest(partition_key=current_key(plans), tags=tags)

    return dg.ScheduleDefinition(
        name=dagster_name(pipeline_id, "schedule"),
        job=job,
        cron_schedule=schedule.expression,
        execution_timezone=schedule.timezone,
        execution_fn=tick,
        default_status=dg.DefaultScheduleStatus.RUNNING if schedule.enabled else dg.DefaultScheduleStatus.STOPPED,
    )
