"""How each asset stands: its last run from Dagster's history, and its lag and rejects from its target."""

from dataclasses import dataclass, replace
from datetime import UTC, datetime

import dagster as dg

from openetl_dagster.config.credentials.vault import Vault
from openetl_dagster.config.problems import ConfigError
from openetl_dagster.core.plan import Plan
from openetl_dagster.engine.connections import opened_target, rejects_of, state_of
from openetl_dagster.orchestration.monitoring.activity import unfinished_runs
from openetl_dagster.orchestration.tables.checks import ERROR_CHECKS
from openetl_dagster.orchestration.tables.partitions import MAX_MARKED
from openetl_dagster.runtime.connections.pool import pooling
from openetl_dagster.runtime.locks import InUseError, NoWait
from openetl_dagster.types.errors import AdapterError

_ROW_COUNT = "dagster/row_count"


@dataclass
class AssetStatus:
    key: str
    # success, failure, canceled, running or never.
    last_run: str = "never"
    last_run_id: str | None = None
    last_run_at: datetime | None = None
    # Since the last sync that committed.
    lag_seconds: int | None = None
    # In the target, where it can count them.
    rows: int | None = None
    # These three are of the last run that succeeded.
    loaded_count: int | None = None
    error_count: int | None = None
    duration_ms: int | None = None
    rejects: int | None = None
    # Why the target cannot be read.
    problem: str | None = None


@pooling()
def asset_statuses(plans: list[Plan], vault: Vault, instance: dg.DagsterInstance) -> list[AssetStatus]:
    unfinished_runs(instance)
    records = instance.get_asset_records([dg.AssetKey(plan.asset_key) for plan in plans])
    last_runs = {record.asset_entry.asset_key: record.asset_entry.last_run_id for record in records}
    statuses, out_of_reach = [], dict[tuple[str | None, ...], str]()
    for plan in plans:
        statuses.append(status := AssetStatus(plan.label))
        _add_history(status, instance, key := dg.AssetKey(plan.asset_key), last_runs.get(key))
        # One wait for a server that is down is enough.
        if problem := out_of_reach.get(server := plan.target.claim[:2]):
            status.problem = problem
            continue
        try:
            _add_target(status, plan, vault)
        except InUseError:
            pass
        except (AdapterError, ConfigError) as error:
            status.problem = str(error)
            out_of_reach |= {server: status.problem} if getattr(error, "retryable", False) else {}
    return statuses


def _add_history(status: AssetStatus, instance: dg.DagsterInstance, key: dg.AssetKey, run_id: str | None) -> None:
    made_by, cursor = None, None
    # A quiet sync counts no rows, and the partitions that a sync covers have no figures at all.
    for _ in range(MAX_MARKED // 20 + 5):
        page = instance.fetch_materializations(key, limit=20, cursor=cursor)
        for record in page.records:
            figures = record.asset_materialization.metadata if record.asset_materialization else {}
            if made_by is None and "loaded_count" in figures:
                made_by, status.last_run_at = record.run_id, datetime.fromtimestamp(int(record.timestamp), UTC)
                status.lag_seconds = _age(status.last_run_at)
                for name in ("loaded_count", "error_count", "duration_ms"):
                    setattr(status, name, figures[name].value)
            if made_by and status.rows is None and isinstance(count := figures.get(_ROW_COUNT), dg.IntMetadataValue):
                status.rows = count.value
        if status.rows is not None or not page.has_more:
            break
        cursor = page.cursor
    status.last_run, status.last_run_id = "success" if made_by else "never", made_by
    if run_id and run_id != made_by and (last := _unsuccessful_since(instance, key, made_by)):
        run = last.dagster_run
        status.last_run = run.status.value.lower() if run.is_finished else "running"
        status.last_run_id, status.last_run_at = run.run_id, last.create_timestamp.replace(microsecond=0)
    elif made_by and any(_failed_in(instance, dg.AssetCheckKey(key, name), made_by) for name in ERROR_CHECKS):
        status.last_run = "failure"


def _unsuccessful_since(instance: dg.DagsterInstance, key: dg.AssetKey, made_by: str | None) -> dg.RunRecord | None:
    """A run that succeeded and made nothing was a dry run, which must not hide a failure before it."""
    planned = dg.EventRecordsFilter(dg.DagsterEventType.ASSET_MATERIALIZATION_PLANNED, key)
    for run_id in dict.fromkeys(one.run_id for one in instance.event_log_storage.get_event_records(planned, 100)):
        if run_id == made_by:
            break
        if (record := instance.get_run_record_by_id(run_id)) and not record.dagster_run.is_success:
            return record
    return None


def _failed_in(instance: dg.DagsterInstance, check: dg.AssetCheckKey, run_id: str) -> bool:
    last = instance.get_latest_asset_check_evaluation_record(check)
    said = last.evaluation if last and last.run_id == run_id else None
    return isinstance(said, dg.AssetCheckEvaluation) and not said.passed


def _add_target(status: AssetStatus, plan: Plan, vault: Vault) -> None:
    if not plan.target.adapter.capabilities.keeps_state:
        return
    connection = replace(plan.target.connection(vault), read_only=True)
    with opened_target(plan, connection, NoWait()) as target:
        state = state_of(plan, target)
        status.lag_seconds = _age(datetime.fromisoformat(state.synced_at)) if state and state.synced_at else None
        status.rejects = len(rejects_of(plan, target)) if state else 0


def _age(moment: datetime) -> int:
    return max(int((datetime.now(UTC) - moment).total_seconds()), 0)
