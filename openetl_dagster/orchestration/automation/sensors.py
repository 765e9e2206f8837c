"""A pipeline's sensors: one syncs the tables that have changed, and one notifications when they go stale."""

import time
import uuid
from dataclasses import replace
from typing import Any

import dagster as dg
from pydantic import Field

from openetl_dagster.config.credentials.secrets import redact
from openetl_dagster.config.credentials.vault import Vault
from openetl_dagster.config.problems import ConfigError
from openetl_dagster.config.timing import Sensor
from openetl_dagster.core.fingerprints import fingerprint
from openetl_dagster.core.log import LOG_CONNECTIONS
from openetl_dagster.core.plan import Plan
from openetl_dagster.core.state import Stored
from openetl_dagster.engine.checks import Verdict
from openetl_dagster.engine.connections import opened_source
from openetl_dagster.engine.sync.listener import RunListener
from openetl_dagster.flows.job import NotReadyError
from openetl_dagster.orchestration.automation.alarms import tell_once
from openetl_dagster.orchestration.automation.wildcards import current_plans
from openetl_dagster.orchestration.launcher import TERMINATED
from openetl_dagster.orchestration.monitoring.activity import live_runs
from openetl_dagster.orchestration.runtime import StepObserver, as_failure
from openetl_dagster.orchestration.tables import checks
from openetl_dagster.orchestration.tables.assets import dagster_name
from openetl_dagster.orchestration.tables.connections import connect
from openetl_dagster.orchestration.tables.metadata import HAS_MORE
from openetl_dagster.orchestration.tables.partitions import SYNC_TAG, current_key
from openetl_dagster.project.project import Project
from openetl_dagster.runtime.locks import InUseError, NoWait
from openetl_dagster.runtime.webhooks import Notifications
from openetl_dagster.types.errors import AdapterError, invalid_config

_LONGEST_PAUSE_SECONDS = 3600
_PAUSE_AFTER_TERMINATE_SECONDS = 60


class Watch(Stored):
    """The change sensor's cursor. Probes are by table."""

    synced: dict[str, str] = Field(default_factory=dict)
    # What the last run was started for.
    asked: dict[str, str] = Field(default_factory=dict)
    run_key: str = ""
    # When that run was asked for, and once it is over, when it ended.
    asked_at: float = 0
    failures: int = 0
    terminated: bool = False


def change_sensor(project: Project, pipeline_id: str, sensor: Sensor, job: Any) -> dg.SensorDefinition:
    pipeline = project.entries[pipeline_id].pipeline
    loaded, interval = project.plans[pipeline_id], int(sensor.interval.total_seconds())

    def tick(context: dg.SensorEvaluationContext) -> dg.RunRequest | dg.SkipReason:
        if any(live_runs(context.instance, job.name, {dg.AssetKey(plan.asset_key) for plan in loaded})):
            return dg.SkipReason("A run is under way.")
        watch = _settled(
            Watch.parse(context.cursor, "The sensor's cursor") if context.cursor else Watch(), loaded, context
        )
        context.update_cursor(watch.model_dump_json())
        pause = _pause(watch, interval)
        if watch.terminated and time.time() < watch.asked_at + pause:
            return dg.SkipReason(f"The last sync was terminated. The next try is within {pause} s.")
        names = {plan.name for plan in current_plans(project, pipeline_id, context.instance, context.log)}
        plans = [plan for plan in loaded if plan.name in names]
        probes, problems = _probes(plans, project.open_vault())
        faults = [(plan, error) for plan, error in problems if not isinstance(error, InUseError | NotReadyError)]
        by_label = {plan.label: error for plan, error in faults}
        tell_once(context.instance, pipeline, "probes", by_label, StepObserver(context.log, RunListener()))
        changed = [plan for plan in plans if probes.get(plan.name) not in (None, watch.synced.get(plan.name))]
        if not changed:
            for plan, error in faults:
                with as_failure(plan):
                    raise error
            return dg.SkipReason(problems[0][1].message if problems else "Nothing has changed.")
        asked = {plan.name: probes[plan.name] for plan in changed}
        # A further change may have mended the failure, so it is synced at once.
        if asked == watch.asked and time.time() < watch.asked_at + pause:
            return dg.SkipReason(f"The last {watch.failures} syncs failed. The next try is within {pause} s.")
        # A run key stays used after its run fails, so each try has its own.
        update: dict[str, Any] = {"asked": asked, "run_key": uuid.uuid4().hex, "asked_at": time.time()}
        # A run may commit and then be killed, so the old probe must not count if the source goes back to it.
        update["synced"] = {name: probe for name, probe in watch.synced.items() if name not in asked}
        context.update_cursor(watch.model_copy(update=update).model_dump_json())
        return dg.RunRequest(
            run_key=str(update["run_key"]),
            tags={SYNC_TAG: "true"},
            asset_selection=[dg.AssetKey(plan.asset_key) for plan in changed],
            partition_key=current_key(changed),
        )

    return dg.SensorDefinition(
        name=dagster_name(pipeline_id, "sensor"),
        description="Syncs the tables whose source has changed.",
        evaluation_fn=tick,
        job=job,
        minimum_interval_seconds=interval,
        default_status=dg.DefaultSensorStatus.RUNNING if sensor.enabled else dg.DefaultSensorStatus.STOPPED,
    )


def _pause(watch: Watch, interval: int) -> int:
    """The first retry after a failure is at once. Whoever terminates a run gets time to stop the sensor."""
    doubled: int = 2 ** min(watch.failures, 20)
    seconds = (
        max(interval, _PAUSE_AFTER_TERMINATE_SECONDS) * doubled // 2 if watch.terminated else interval * (doubled - 2)
    )
    return min(seconds, _LONGEST_PAUSE_SECONDS)


def _settled(watch: Watch, plans: list[Plan], context: dg.SensorEvaluationContext) -> Watch:
    """A probe counts as synced only once its table was materialized by the run that it started."""
    if not watch.run_key:
        return watch
    runs = context.instance.get_runs(dg.RunsFilter(tags={"dagster/run_key": watch.run_key}))
    kind = dg.DagsterEventType.ASSET_MATERIALIZATION
    events = [entry.dagster_event for run in runs for entry in context.instance.all_logs(run.run_id, of_type=kind)]
    made = [event.materialization for event in events if event]
    # A sync that a limit cut short is no failure, and no reason to stop either.
    names = {dg.AssetKey(plan.asset_key): plan.name for plan in plans}
    going = {names.get(one.asset_key, "") for one in made if HAS_MORE in one.metadata}
    done = {names.get(one.asset_key, "") for one in made} & watch.asked.keys()
    left = {name: probe for name, probe in watch.asked.items() if name not in done}
    synced = watch.synced | {name: watch.asked[name] for name in done - going}
    if not left:
        return Watch(synced=synced)
    terminated = any(run.status in TERMINATED for run in runs)
    return Watch(synced=synced, asked=left, asked_at=time.time(), failures=watch.failures + 1, terminated=terminated)


def _probes(plans: list[Plan], vault: Vault) -> tuple[dict[str, str], list[tuple[Plan, AdapterError]]]:
    probes, problems = {}, []
    for plan in plans:
        side = plan.source
        with as_failure(plan):
            try:
                connection = replace(connect(side, vault), written_files=tuple(plan.target.local_files))
                with opened_source(side, connection, NoWait(), 1 + LOG_CONNECTIONS * plan.reads_log) as source:
                    # A changed pipeline needs a sync too.
                    probes[plan.name] = fingerprint(
                        source.probe(side.table), plan.pipeline.model_dump(exclude_defaults=True)
                    )
            except ConfigError as error:
                problems.append((plan, invalid_config(str(error))))
            except AdapterError as error:
                problems.append((plan, error))
                if error.retryable:
                    break
    return probes, problems


def freshness_sensor(project: Project, pipeline_id: str, plans: list[Plan]) -> dg.SensorDefinition:
    """A check that only ran after each sync could never see that the syncs have stopped."""

    def tick(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        vault, events, notifications = project.open_vault(), [], Notifications()
        for plan in plans:
            key = dg.AssetCheckKey(dg.AssetKey(plan.asset_key), checks.FRESHNESS)
            if (was_fresh := _was_fresh(context.instance, key)) is None:
                continue
            with as_failure(plan):
                try:
                    (verdict,) = checks.evaluate(plan, vault, [key.name], NoWait()).values()
                except InUseError:
                    continue
                except (AdapterError, ConfigError) as error:
                    verdict = Verdict(False, redact(f"The target cannot be read. {error}"))
            if verdict.passed != was_fresh:
                events.append(checks.evaluation(plan, key.name, verdict, is_error=False))
                if not verdict.passed:
                    notifications.add(plan.pipeline, "check_failed", plan.label, verdict.description, check=key.name)
        notifications.send(StepObserver(context.log, RunListener()))
        return dg.SensorResult(asset_events=list(events))

    return dg.SensorDefinition(
        name=dagster_name(pipeline_id, "freshness"),
        description="Fails the freshness check of tables that have gone stale.",
        evaluation_fn=tick,
        minimum_interval_seconds=300,
        default_status=dg.DefaultSensorStatus.RUNNING,
    )


def _was_fresh(instance: dg.DagsterInstance, key: dg.AssetCheckKey) -> bool | None:
    """What the check last said. None while no run has either reached the check or failed."""
    # A run that fails leaves a record with no verdict, so the latest record will not do.
    summary = instance.event_log_storage.get_asset_check_summary_records([key])[key]
    if (last := summary.last_completed_check_execution_record) and isinstance(last.evaluation, dg.AssetCheckEvaluation):
        return last.evaluation.passed
    run = instance.get_run_by_id(summary.last_run_id) if summary.last_run_id else None
    return True if run and run.status == dg.DagsterRunStatus.FAILURE else None
