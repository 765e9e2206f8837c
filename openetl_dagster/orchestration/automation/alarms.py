"""Tells webhooks of failures that no run can tell them, as when its worker died or a sensor cannot start one."""

from collections.abc import Mapping

import dagster as dg

from openetl_dagster.config.pipeline import Pipeline
from openetl_dagster.core.fingerprints import fingerprint
from openetl_dagster.core.plan import Plan
from openetl_dagster.engine.sync.listener import RunListener
from openetl_dagster.orchestration.runtime import StepObserver
from openetl_dagster.orchestration.tables.assets import dagster_name
from openetl_dagster.runtime.observer import Observer
from openetl_dagster.runtime.webhooks import Notifications
from openetl_dagster.types.errors import AdapterError


def tell_once(
    instance: dg.DagsterInstance,
    pipeline: Pipeline,
    topic: str,
    problems: Mapping[str, AdapterError],
    observer: Observer,
) -> None:
    """Logs a tick's problems, which are by asset. The webhooks hear of them only when they begin or change."""
    # Not in the cursor, which a tick that fails does not save.
    key, storage = f"openetl/{pipeline.id}/problems/{topic}", instance.daemon_cursor_storage
    now, notifications = (
        fingerprint({label: error.code for label, error in problems.items()}) if problems else "",
        Notifications(),
    )
    for label, error in problems.items():
        observer.warning(f"{label}: {error.message}")
        notifications.add(pipeline, "error", label, error.message, code=error.code.value)
    if storage.get_cursor_values({key}).get(key, "") != now:
        notifications.send(observer)
        storage.set_cursor_values({key: now})


def alarm_sensor(pipeline_id: str, plans: list[Plan]) -> dg.SensorDefinition:
    @dg.run_failure_sensor(
        name=dagster_name(pipeline_id, "alarm"),
        description="Sends the error webhook for a run that died or never started.",
        # A run from `openetl run` names the location "openetl", whatever this one is called.
        monitor_all_code_locations=True,
        default_status=dg.DefaultSensorStatus.RUNNING,
    )
    def alarm(context: dg.RunFailureSensorContext) -> None:
        run = context.dagster_run
        reason = run.tags.get("dagster/failure_reason")
        if reason == "STEP_FAILURE":
            return
        notifications, is_whole = Notifications(run.run_id), run.job_name == dagster_name(pipeline_id, "sync")
        message = context.failure_event.message or "The run died."
        # This may arrive after the retry's own message.
        message += " Another run takes its place." * (run.tags.get("dagster/will_retry") == "true")
        for plan in plans:
            if dg.AssetKey(plan.asset_key) in run.asset_selection if run.asset_selection else is_whole:
                notifications.add(plan.pipeline, "error", plan.label, message)
        notifications.send(StepObserver(context.log, RunListener()))

    return alarm
