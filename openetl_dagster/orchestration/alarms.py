"""Tells webhooks of a run that could not tell them itself, as when its worker died."""

import dagster as dg

from openetl_dagster.core.listener import RunListener
from openetl_dagster.core.notices import Notices
from openetl_dagster.core.plan import Plan
from openetl_dagster.orchestration.assets import dagster_name
from openetl_dagster.orchestration.runtime import StepObserver


def alarm_sensor(pipeline_id: str, plans: list[Plan]) -> dg.SensorDefinition:
    @dg.run_failure_sensor(
        name=dagster_name(pipeline_id, "alarm"),
        description="Sends the error webhook for a run that died or never started.",
        # A run from `openetl run` belongs to no code location.
        monitor_all_code_locations=True,
        default_status=dg.DefaultSensorStatus.RUNNING,
    )
    def alarm(context: dg.RunFailureSensorContext) -> None:
        run = context.dagster_run
        reason = run.tags.get("dagster/failure_reason")
        if reason == "STEP_FAILURE":
            return
        notices, is_whole = Notices(run.run_id), run.job_name == dagster_name(pipeline_id, "sync")
        message = context.failure_event.message or "The run died."
        # This may arrive after the retry's own message.
        message += " Another run takes its place." * (run.tags.get("dagster/will_retry") == "true")
        for plan in plans:
            if dg.AssetKey(plan.asset_key) in run.asset_selection if run.asset_selection else is_whole:
                notices.add(plan.pipeline, "error", plan.label, message)
        notices.send(StepObserver(context.log, RunListener()))

    return alarm
