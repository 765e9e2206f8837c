"""Runs pipelines' jobs in this process, recording them in the project's Dagster instance."""

import dagster as dg
from dagster._core.definitions.job_base import InMemoryJob
from dagster._core.execution.api import execute_run
from dagster._core.remote_origin import RegisteredCodeLocationOrigin, RemoteJobOrigin, RemoteRepositoryOrigin

from openetl_dagster.engine.sync.listener import RunListener
from openetl_dagster.orchestration.automation.wildcards import report_dropped
from openetl_dagster.orchestration.definitions import project_definitions
from openetl_dagster.orchestration.instance import LOCATION_NAME, dagster_home, open_instance
from openetl_dagster.orchestration.launcher import TERMINATED, interrupt_when_terminated
from openetl_dagster.orchestration.monitoring.activity import PROCESS_TAG, this_process, unfinished_runs
from openetl_dagster.orchestration.tables.assets import dagster_name
from openetl_dagster.orchestration.tables.partitions import SYNC_TAG, current_key
from openetl_dagster.orchestration.tables.resources import RunOptions
from openetl_dagster.project.project import Project
from openetl_dagster.project.tasks.discovery import discover
from openetl_dagster.types.errors import AdapterError

# Where the UI finds a run's job, to execute it again.
_REPOSITORY = RemoteRepositoryOrigin(RegisteredCodeLocationOrigin(LOCATION_NAME), "__repository__")


class Runner:
    def __init__(self, project: Project, listener: RunListener, options: RunOptions) -> None:
        self._project, self._listener, self._options = project, listener, options
        self._instance = open_instance(dagster_home(project))
        unfinished_runs(self._instance)

    def close(self) -> None:
        self._instance.dispose()

    def refresh_tables(self, pipeline_id: str) -> None:
        try:
            discover(self._project, pipeline_id, self._listener, columns=False)
        finally:
            if not self._options.dry_run:
                report_dropped(self._project, pipeline_id, self._instance, self._listener)

    def run(self, pipeline_id: str, keys: tuple[str, str] | None = None) -> None:
        """A sync, or with `keys` a backfill of the partitioned tables from the first key to the last."""
        # The command has reported the failure and ended, so the daemon must not run it again.
        plans, tags = self._project.plans[pipeline_id], {PROCESS_TAG: this_process(), "dagster/max_retries": "0"}
        if keys is None:
            tags |= {SYNC_TAG: "true"} | ({"dagster/partition": key} if (key := current_key(plans)) else {})
        else:
            plans = [plan for plan in plans if plan.pipeline.partitions]
            tags |= {"dagster/asset_partition_range_start": keys[0], "dagster/asset_partition_range_end": keys[1]}
        definitions = project_definitions(self._project, [pipeline_id], self._listener)
        job = definitions.resolve_job_def(dagster_name(pipeline_id, "sync"))
        run = self._instance.create_run_for_job(
            job,
            run_config={
                "loggers": {"console": {"config": {"log_level": "CRITICAL"}}},
                "resources": {dagster_name(pipeline_id, "options"): {"config": self._options.model_dump()}},
            },
            tags=tags,
            asset_selection=None if keys is None else {dg.AssetKey(plan.asset_key) for plan in plans},
            remote_job_origin=RemoteJobOrigin(_REPOSITORY, job.name),
        )
        with interrupt_when_terminated(self._instance, run.run_id):
            result = execute_run(InMemoryJob(job), run, self._instance)
        if result.dagster_run.status in TERMINATED:
            raise KeyboardInterrupt
        for event in result.get_step_failure_events():
            failure = event.step_failure_data
            if failure.error and "Interrupt" in (failure.error.cls_name or ""):
                raise KeyboardInterrupt
            if failure.user_failure_data is None:
                raise AdapterError(f"The run stopped: {failure.error_display_string}")
        if not result.success and not result.get_step_failure_events():
            raise AdapterError(f"The run stopped: {result.get_run_failure_event().message}")
