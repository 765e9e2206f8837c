"""Every use of a private Dagster API. `tests/orchestration/test_internals.py` pins each, and keeps them all here.

An API is private if it is not exported by `dagster`, starts with an underscore, or is a method that Dagster does not
mark `@public`. A minor release may change one, so pyproject.toml allows only one minor version of Dagster.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

import dagster as dg
from dagster._core.definitions.job_base import InMemoryJob
from dagster._core.execution.api import execute_run
from dagster._core.instance.ref import InstanceRef
from dagster._core.launcher import CheckRunHealthResult, WorkerStatus
from dagster._core.remote_origin import RegisteredCodeLocationOrigin, RemoteJobOrigin, RemoteRepositoryOrigin

from openetl_dagster.runtime.imports import postponing

# Only these tags say why a run failed, and how it relates to its retries.
FAILURE_REASON_TAG, WILL_RETRY_TAG = "dagster/failure_reason", "dagster/will_retry"
RETRY_NUMBER_TAG, ROOT_RUN_TAG = "dagster/retry_number", "dagster/root_run_id"
# The class is public, but a setting can name it only by its private module.
NO_COMPUTE_LOGS = {"module": "dagster._core.storage.noop_compute_log_manager", "class": "NoOpComputeLogManager"}
_ALEMBIC = [f"alembic.{name}" for name in ("command", "config", "runtime.environment", "runtime.migration", "script")]
_DAEMON = (
    *("auto_run_reexecution.event_log_consumer", "backfill", "controller", "daemon", "monitoring", "sensor"),
    *("monitoring.run_monitoring", "run_coordinator.queued_run_coordinator_daemon"),
)

Partitions = dg.TimeWindowPartitionsDefinition
Terminate = Callable[[dg.DagsterInstance, str], bool]


def load_instance(home: Path, overrides: dict[str, Any]) -> dg.DagsterInstance:
    """`DagsterInstance.get` reads only DAGSTER_HOME, and cannot override a setting of dagster.yaml."""
    return dg.DagsterInstance.from_ref(InstanceRef.from_dir(str(home), overrides=overrides))


def create_run(
    instance: dg.DagsterInstance, definitions: dg.Definitions, job_name: str, location: str, **settings: Any
) -> tuple[str, Callable[[], dg.JobExecutionResult]]:
    """Gives the id of a new run, and a function that executes the run in this process.

    `execute_in_process` stores no code location with a run, so the UI could not re-execute the run.
    """
    job = definitions.resolve_job_def(job_name)
    repository = RemoteRepositoryOrigin(RegisteredCodeLocationOrigin(location), "__repository__")
    run = instance.create_run_for_job(job, remote_job_origin=RemoteJobOrigin(repository, job_name), **settings)
    return run.run_id, lambda: execute_run(InMemoryJob(job), run, instance)


def step_error(event: dg.DagsterEvent) -> tuple[str, str | None]:
    """The class name of a failed step's exception, and its text unless it is a `Failure`. Events hide these details."""
    failure = event.step_failure_data
    text = failure.error_display_string if failure.user_failure_data is None else None
    return (failure.error and failure.error.cls_name) or "", text


def assets_of_this_process(context: dg.AssetExecutionContext) -> dict[dg.AssetKey, bool]:
    """The assets that this process materializes in its run, and whether each can start without waiting for a step.

    A run's selection is public, but not which steps its executor has given to this process.
    """
    step_context = context.get_step_execution_context()
    plan, layer = step_context.execution_plan, step_context.job_def.asset_layer
    return {
        key: not upstream
        for step, upstream in plan.get_executable_step_deps().items()
        for key in layer.get_selected_entity_keys_for_node(plan.get_step_by_key(step).node_handle)
        if isinstance(key, dg.AssetKey)
    }


def mark_failed(instance: dg.DagsterInstance, run: dg.DagsterRun, reason: str) -> None:
    """No public method changes the status of a run."""
    instance.report_run_failed(run, reason)


def mark_canceling(instance: dg.DagsterInstance, run: dg.DagsterRun) -> None:
    """No public method changes the status of a run."""
    instance.report_run_canceling(run)


def last_event_time(instance: dg.DagsterInstance, run_id: str) -> float | None:
    """The public methods read events by asset or by run status, and cannot read the log of one run."""
    latest = instance.get_records_for_run(run_id, limit=1, ascending=False).records
    return latest[0].timestamp if latest else None


def run_materializations(instance: dg.DagsterInstance, run_id: str) -> list[dg.AssetMaterialization]:
    """`fetch_materializations` cannot filter by run."""
    entries = instance.all_logs(run_id, of_type=dg.DagsterEventType.ASSET_MATERIALIZATION)
    return [entry.asset_materialization for entry in entries if entry.asset_materialization]


def materialization_metadata(entry: dg.EventLogEntry) -> Mapping[str, dg.MetadataValue[Any]]:
    """`fetch_materializations` is public, but the way from its records to their materializations is not."""
    return entry.asset_materialization.metadata if entry.asset_materialization else {}


def last_run_ids(instance: dg.DagsterInstance, keys: list[dg.AssetKey]) -> dict[dg.AssetKey, str | None]:
    """The last run that planned each asset. `get_asset_records` is public, but the class of its records is not."""
    return {one.asset_entry.asset_key: one.asset_entry.last_run_id for one in instance.get_asset_records(keys)}


def planned_run_ids(instance: dg.DagsterInstance, key: dg.AssetKey, limit: int) -> list[str]:
    """The latest runs that planned the asset. A run that failed has no materialization to find it by."""
    planned = dg.EventRecordsFilter(dg.DagsterEventType.ASSET_MATERIALIZATION_PLANNED, key)
    return list(dict.fromkeys(one.run_id for one in instance.event_log_storage.get_event_records(planned, limit)))


def last_check(instance: dg.DagsterInstance, key: dg.AssetCheckKey) -> tuple[str | None, bool | None]:
    """The run of a check's last result and whether it passed. No public method reads the results of checks.

    While the check has no result, this gives the last run that planned the check, and None.
    """
    summary = instance.event_log_storage.get_asset_check_summary_records([key])[key]
    if (last := summary.last_completed_check_execution_record) and isinstance(last.evaluation, dg.AssetCheckEvaluation):
        return last.run_id, last.evaluation.passed
    return summary.last_run_id, None


def read_value(instance: dg.DagsterInstance, key: str) -> str:
    """Reads what `write_value` stored, or an empty text."""
    return instance.daemon_cursor_storage.get_cursor_values({key}).get(key, "")


def write_value(instance: dg.DagsterInstance, key: str, value: str) -> None:
    """A schedule has no cursor, and a sensor's cursor is neither shared nor saved when its tick fails."""
    instance.daemon_cursor_storage.set_cursor_values({key: value})


def location_name(context: dg.SensorEvaluationContext) -> str | None:
    """The public context names the sensor's repository, but not its code location."""
    return context.code_location_origin.location_name if context.code_location_origin else None


def partition_range(partitions: Partitions) -> tuple[str | None, str | None]:
    """The first and the last key. The public `get_partition_keys` makes all keys, which is slow for hourly ones."""
    return partitions.get_first_partition_key(), partitions.get_last_partition_key()


def has_partition(partitions: Partitions, key: str) -> bool:
    """The public way to tell is to make all keys."""
    return partitions.has_partition_key(key)


def partition_window(partitions: Partitions, key: str) -> dg.TimeWindow:
    """The public API gives only the window of a step that is running."""
    return partitions.time_window_for_partition_key(key)


def latest_partitions(partitions: Partitions) -> Iterator[tuple[str, dg.TimeWindow]]:
    """Each key with its window, newest first. The public API cannot walk backwards."""
    window, first = partitions.get_last_partition_window(), partitions.get_first_partition_window()
    while window and first:
        yield partitions.get_partition_key_for_timestamp(window.start.timestamp()), window
        window = None if window.start <= first.start else partitions.get_prev_partition_window(window.start)


class CheckSpec(dg.AssetCheckSpec):
    """Dagster names a check's output after its asset, and fails on a space in that name. No argument changes this."""

    def get_python_identifier(self) -> str:
        return str(self.name)


# The classes below are made by functions, so that SQLAlchemy and Celery are imported only where they are used.


def sqlite_storages() -> tuple[type, type, type]:
    """Dagster's SQLite storages for events, runs and schedules, on the same files, without their repeated work.

    Dagster's own load all migrations whenever they open a file. They also open it, inspect its tables and compile
    their statements again for each event. No setting avoids that.
    """
    import sqlalchemy

    # Only a migration needs Alembic, and the storages need only two small classes of the daemon.
    with postponing(*_ALEMBIC, *(f"dagster._daemon.{name}" for name in _DAEMON)):
        import dagster._daemon.types  # noqa: F401
        from dagster._core.storage import sql
    from dagster._core.events import ASSET_CHECK_EVENTS, ASSET_EVENTS, EVENT_TYPE_TO_PIPELINE_RUN_STATUS
    from dagster._core.storage.event_log import schema
    from dagster._core.storage.event_log.sqlite import sqlite_event_log
    from dagster._core.storage.runs import RunStorageSqlMetadata, SqliteRunStorage
    from dagster._core.storage.schedules import ScheduleStorageSqlMetadata, SqliteScheduleStorage

    from openetl_dagster.orchestration.sqlite_files import SqliteFiles, last_migration

    index, insert_event = sqlite_event_log.INDEX_SHARD_NAME, schema.SqlEventLogStorageTable.insert()
    indexed_events = {*ASSET_EVENTS, *ASSET_CHECK_EVENTS, *EVENT_TYPE_TO_PIPELINE_RUN_STATUS}

    newest_migration = partial(last_migration, Path(sql.__file__).with_name("alembic") / "versions")
    assets, has_key = schema.AssetKeyTable, schema.AssetKeyTable.c.asset_key == sqlalchemy.bindparam("key")
    insert_asset, update_asset = assets.insert(), assets.update().where(has_key)
    select_asset = assets.select().where(has_key)

    class EventLog(sqlite_event_log.SqliteEventLogStorage):
        def __init__(self, base_dir: str, inst_data: Any = None) -> None:
            # A power cut may then lose the last events. Whether a run has succeeded is kept with the runs.
            self._files, self._found = SqliteFiles(base_dir, synchronous="NORMAL"), set[str]()
            is_new = self._files.create(index, schema.SqlEventLogStorageMetadata, newest_migration)
            super().__init__(base_dir, inst_data)
            if is_new:
                self.reindex_events()
                self.reindex_assets()

        @classmethod
        def from_config_value(cls, inst_data: Any, config_value: Any) -> Self:
            return cls(inst_data=inst_data, **config_value)

        def run_connection(self, run_id: str | None = None) -> AbstractContextManager[sqlalchemy.Connection]:
            assert run_id is not None
            if run_id not in self._initialized_dbs:
                if not (self._files.version(run_id) or self._files.create_like(run_id, index)):
                    # Dagster's own connection completes a file that another process has begun.
                    with super().run_connection(run_id):
                        pass
                self._initialized_dbs.add(run_id)
            return self._files.transaction(run_id)

        def index_connection(self) -> AbstractContextManager[sqlalchemy.Connection]:
            return self.run_connection(index)

        def store_event(self, event: dg.EventLogEntry) -> None:
            row, kind = self._event_to_row(event), event.dagster_event_type
            with self.run_connection(event.run_id) as connection:
                connection.execute(insert_event, row)
            if kind in indexed_events:
                with self.index_connection() as connection:
                    event_id = connection.execute(insert_event, row).lastrowid
                    if kind in ASSET_CHECK_EVENTS:
                        self.store_asset_check_event(event, event_id)
                    elif kind in ASSET_EVENTS:
                        self._store_asset_event_tags(connection, [event], [event_id])
                        values = self._get_asset_entry_values(event, event_id, self.has_asset_key_index_cols())
                        if values and not connection.execute(update_asset, values | {"key": row["asset_key"]}).rowcount:
                            connection.execute(insert_asset, values | {"asset_key": row["asset_key"]})
            # The UI shows new events when the run's file changes, but SQLite writes them to a file beside it.
            with suppress(OSError):
                os.utime(self.path_for_shard(event.run_id))

        def get_asset_records(self, asset_keys: Sequence[dg.AssetKey] | None = None) -> Sequence[Any]:
            # Each step asks for two assets, one at a time. Only wiped assets and old files need Dagster's long way.
            if asset_keys and len(asset_keys) == 1 and self.can_read_asset_status_cache():
                with self.index_connection() as connection:
                    row = connection.execute(select_asset, {"key": asset_keys[0].to_string()}).mappings().first()
                if row and not row["asset_details"]:
                    last = row["last_materialization"] and dg.deserialize_value(row["last_materialization"])
                    if isinstance(last, dg.EventLogRecord | None):
                        return [self._construct_asset_record_from_row(row, last, True)]
            return super().get_asset_records(asset_keys)

        def has_table(self, table_name: str) -> bool:
            return self._exists(super().has_table, table_name)

        def has_secondary_index(self, name: str) -> bool:
            return self._exists(super().has_secondary_index, name)

        def has_asset_key_col(self, column_name: str) -> bool:
            return self._exists(super().has_asset_key_col, column_name)

        def _exists(self, look_up: Callable[[str], bool], name: str) -> bool:
            """A migration may add a table, an index or a column at any time, so only a yes is remembered."""
            if name not in self._found and look_up(name):
                self._found.add(name)
            return name in self._found

        def dispose(self) -> None:
            super().dispose()
            self._files.close()

    def in_one_file(base: Any, name: str, tables: sqlalchemy.MetaData) -> type:
        class Storage(base):  # type: ignore[misc]
            @classmethod
            def from_config_value(cls, inst_data: Any, config_value: Any) -> Self:
                files = SqliteFiles(config_value["base_dir"])
                storage = cls(files.url(name), inst_data)
                storage._files = files
                if files.create(name, tables, newest_migration):
                    storage.migrate()
                    storage.optimize()
                elif not files.version(name):
                    base.from_local(config_value["base_dir"])
                # Dagster never disposes of the schedules' storage, which a command hardly uses.
                files.close()
                return storage

            def connect(self) -> Any:
                return self._files.transaction(name)

            def dispose(self) -> None:
                self._files.close()

        return Storage

    runs = in_one_file(SqliteRunStorage, "runs", RunStorageSqlMetadata)
    return EventLog, runs, in_one_file(SqliteScheduleStorage, "schedules", ScheduleStorageSqlMetadata)


def local_launcher(terminate_other: Terminate) -> type:
    """Only a launcher hears of the UI's Terminate, and the methods of a launcher are private."""

    class LocalLauncher(dg.DefaultRunLauncher):
        def terminate(self, run_id: str) -> bool:
            return terminate_other(self._instance, run_id) or super().terminate(run_id)  # type: ignore[no-untyped-call]

    return LocalLauncher


def celery_app(broker: str | None) -> Any:
    """An app with the task that executes a run. dagster-celery exports only an executor, which runs single steps."""
    from dagster_celery.make_app import make_app
    from dagster_celery.tasks import create_execute_job_task

    app = make_app({"broker": broker, "backend": broker})  # type: ignore[no-untyped-call]
    create_execute_job_task(app)
    return app


def celery_launcher(terminate_other: Terminate, is_lost: Callable[[dg.DagsterInstance, str, Any], bool]) -> type:
    """dagster-celery trusts a task's stored status, which stays STARTED when the worker's machine dies.

    Only a subclass can check another way. `is_lost` gets a run's id and its Celery result, or None if it has no task.
    """
    from dagster_celery.launcher import CeleryRunLauncher
    from dagster_celery.tags import DAGSTER_CELERY_TASK_ID_TAG

    class WorkerLauncher(CeleryRunLauncher):
        @property
        def supports_resume_run(self) -> bool:
            return False

        def check_run_worker_health(self, run: dg.DagsterRun) -> CheckRunHealthResult:
            task_id = run.tags.get(DAGSTER_CELERY_TASK_ID_TAG)
            if is_lost(self._instance, run.run_id, self.celery.AsyncResult(task_id) if task_id else None):
                return CheckRunHealthResult(WorkerStatus.NOT_FOUND, "No worker has this run any more.")
            return CheckRunHealthResult(WorkerStatus.RUNNING)

        def terminate(self, run_id: str) -> bool:
            run = self._instance.get_run_by_id(run_id)
            if run is None or run.is_finished or DAGSTER_CELERY_TASK_ID_TAG not in run.tags:
                return terminate_other(self._instance, run_id)
            # Without this, the run would count as failed, and be retried.
            mark_canceling(self._instance, run)
            return super().terminate(run_id)

    return WorkerLauncher
