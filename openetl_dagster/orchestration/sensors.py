"""A pipeline's sensors: one syncs the tables that have changed, and one notices when they go stale."""

import time
import uuid
from contextlib import closing
from dataclasses import replace
from typing import Any

import dagster as dg
from pydantic import Field

from openetl_dagster.config.timing import Sensor
from openetl_dagster.config.vault import Vault
from openetl_dagster.core.errors import AdapterError
from openetl_dagster.core.listener import RunListener
from openetl_dagster.core.locks import Impatient, InUseError, lock_files
from openetl_dagster.core.notices import Notices
from openetl_dagster.core.plan import Plan
from openetl_dagster.core.pool import within_caps
from openetl_dagster.core.selection import fingerprint
from openetl_dagster.core.state import Stored
from openetl_dagster.flows.job import NotReadyError
from openetl_dagster.orchestration import checks
from openetl_dagster.orchestration.activity import is_busy
from openetl_dagster.orchestration.assets import dagster_name
from openetl_dagster.orchestration.connections import connect
from openetl_dagster.orchestration.metadata import HAS_MORE
from openetl_dagster.orchestration.partitions import SYNC_TAG, current_key
from openetl_dagster.orchestration.runtime import StepObserver, as_failure
from openetl_dagster.project.project import Project

_LONGEST_PAUSE_SECONDS = 3600


class Watch(Stored):
    """The change sensor's cursor. Probes are by table."""

    synced: dict[str, str] = Field(default_factory=dict)
    # What the last run was started for.
    asked: dict[str, str] = Field(default_factory=dict)
    run_key: str = ""
    asked_at: float = 0
    failures: int = 0


def change_sensor(project: Project, pipeline_id: str, sensor: Sensor, job: Any) -> dg.SensorDefinition:
    plans, interval = project.plans[pipeline_id], int(sensor.interval.total_seconds())

    def tick(context: dg.SensorEvaluationContext) -> dg.RunRequest | dg.SkipReason:
        if is_busy(context.instance, job.name, {dg.AssetKey(plan.asset_key) for plan in plans}):
            return dg.SkipReason("A run is under way.")
        watch = _settled(
            Watch.parse(context.cursor, "The sensor's cursor") if context.cursor else Watch(), plans, context
        )
        context.update_cursor(watch.model_dump_json())
        probes, problems = _probes(plans, project.open_vault())
        changed = [plan for plan in plans if probes.get(plan.name) not in (None, watch.synced.get(plan.name))]
        if not changed:
            if problems and isinstance(problems[0][1], NotReadyError):
                return dg.SkipReason(problems[0][1].message)
            if problems and not isinstance(problems[0][1], InUseError):
                with as_failure(problems[0][0]):
                    raise problems[0][1]
            return dg.SkipReason("Nothing has changed.")
        # The first retry is at once, and so is one after a further change.
        pause = min(interval * (2 ** min(watch.failures, 20) - 2), _LONGEST_PAUSE_SECONDS)
        asked = {plan.name: probes[plan.name] for plan in changed}
        if asked == watch.asked and time.time() < watch.asked_at + pause:
            return dg.SkipReason(f"The last {watch.failures} syncs failed. The next try is within {pause} s.")
        # A run key stays used after its run fails, so each try has its own.
        update = {"asked": asked, "run_key": uuid.uuid4().hex, "asked_at": time.time()}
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
    return Watch(synced=synced, asked=left, asked_at=watch.asked_at, failures=watch.failures + 1 if left else 0)


def _probes(plans: list[Plan], vault: Vault) -> tuple[dict[str, str], list[tuple[Plan, AdapterError]]]:
    probes, problems = {}, []
    for plan in plans:
        side = plan.source
        with as_failure(plan):
            connection = replace(connect(side, vault), written_files=tuple(plan.target.local_files))
            try:
                with (
                    within_caps([(connection, 1)], Impatient()),
                    lock_files(side.local_files, Impatient()),
                    closing(side.adapter.open_source(connection)) as source,
                ):
                    # A changed pipeline needs a sync too.
                    probes[plan.name] = fingerprint(
                        source.probe(side.table), plan.pipeline.model_dump(exclude_defaults=True)
                    )
            except AdapterError as error:
                problems.append((plan, error))
                if error.retryable:
                    break
    return probes, problems


def freshness_sensor(project: Project, pipeline_id: str, plans: list[Plan]) -> dg.SensorDefinition:
    """A check that only ran after each sync could never see that the syncs have stopped."""

    def tick(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        vault, events, notices = project.open_vault(), [], Notices()
        for plan in plans:
            key = dg.AssetCheckKey(dg.AssetKey(plan.asset_key), checks.FRESHNESS)
            last = context.instance.get_latest_asset_check_evaluation_record(key)
            if last is None or not isinstance(said := last.evaluation, dg.AssetCheckEvaluation):
                continue
            with as_failure(plan):
                try:
                    (verdict,) = checks.evaluate(plan, vault, [key.name], Impatient()).values()
                except InUseError:
                    continue
            if verdict.passed != said.passed:
                events.append(checks.evaluation(plan, key.name, verdict, is_error=False))
                if not verdict.passed:
                    notices.add(plan.pipeline, "check_failed", plan.label, verdict.description, check=key.name)
        notices.send(StepObserver(context.log, RunListener()))
        return dg.SensorResult(asset_events=list(events))

    return dg.SensorDefinition(
        name=dagster_name(pipeline_id, "freshness"),
        description="Fails the freshness check of tables that have gone stale.",
        evaluation_fn=tick,
        minimum_interval_seconds=300,
        default_status=dg.DefaultSensorStatus.RUNNING,
    )
