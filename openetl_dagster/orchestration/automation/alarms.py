"""Sends webhooks for failures that no run can report, such as a dead worker or a sensor that cannot start a run."""

from collections.abc import Mapping
from logging import Logger

import dagster as dg

from openetl_dagster.config.pipeline import Pipeline
from openetl_dagster.core.plan import Plan
from openetl_dagster.core.state import fingerprint
from openetl_dagster.orchestration import internals
from openetl_dagster.orchestration.runtime import StepObserver
from openetl_dagster.orchestration.tables.assets import dagster_name
from openetl_dagster.runtime.webhooks import Notifications
from openetl_dagster.types.errors import AdapterError


def report_problems(
    instance: dg.DagsterInstance, pipeline: Pipeline, topic: str, problems: Mapping[str, AdapterError], log: Logger
) -> None:
    """Logs a tick's problems, given by asset. Sends webhooks only when the problems begin or change."""
    key, observer, notifications = f"openetl/{pipeline.id}/problems/{topic}", StepObserver(log), Notifications()
    now = fingerprint({label: error.code for label, error in problems.items()}) if problems else ""
    for label, error in problems.items():
        observer.warning(f"{label}: {error.message}")
        notifications.add(pipeline, "error", label, error.message, code=error.code.value)
    if internals.read_value(instance, key) != now:
        notifications.send(observer)
        internals.write_value(instance, key, now)


def alarm_sensor(pipeline_id: str, plans: list[Plan]) -> dg.SensorDefinition:
    @dg.run_failure_sensor(
        name=dagster_name(pipeline_id, "alarm"),
        description="Sends the error webhook for a run that died or never started.",
        # A run from `openetl run` names the location "openetl", whatever this location is called.
        monitor_all_code_locations=True,
        default_status=dg.DefaultSensorStatus.RUNNING,
    )
    def alarm(context: dg.RunFailureSensorContext) -> None:
        run = context.dagster_run
        if run.tags.get(internals.FAILURE_REASON_TAG) == "STEP_FAILURE":
            return
        notifications, is_our_job = Notifications(run.run_id), run.job_name == dagster_name(pipeline_id, "sync")
        message = context.failure_event.message or "The run died."
        # The webhook may get this message after the retry's own, so it says that a retry follows.
        message += " Another run takes its place." * (run.tags.get(internals.WILL_RETRY_TAG) == "true")
        for plan in plans:
            if dg.AssetKey(plan.asset_key) in run.asset_selection if run.asset_selection else is_our_job:
                notifications.add(plan.pipeline, "error", plan.label, message)
        notifications.send(StepObserver(context.log))

    return alarm
