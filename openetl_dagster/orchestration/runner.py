"""Runs pipelines' jobs in this process, recording them in the project's Dagster instance."""

import dagster as dg

from openetl_dagster.core.errors import AdapterError
from openetl_dagster.core.listener import RunListener
from openetl_dagster.orchestration.activity import PROCESS_TAG, this_process, unfinished_runs
from openetl_dagster.orchestration.assets import dagster_name
from openetl_dagster.orchestration.definitions import project_definitions
from openetl_dagster.orchestration.instance import dagster_home, open_instance
from openetl_dagster.orchestration.partitions import SYNC_TAG, current_key
from openetl_dagster.project.project import Project


class Runner:
    def __init__(self, project: Project, listener: RunListener) -> None:
        self._project, self._listener = project, listener
        self._instance = open_instance(dagster_home(project))
        unfinished_runs(self._instance)

    def close(self) -> None:
        self._instance.dispose()

    def run(
        self,
        pipeline_id: str,
        keys: tuple[str, str] | None = None,
        *,
        full_refresh: bool = False,
        dry_run: bool = False,
    ) -> None:
        """A sync, or with `keys` a backfill of the partitioned tables from the first key to the last."""
        # The daemon cannot start such a run again, so it must not promise to.
        plans, tags = self._project.plans[pipeline_id], {PROCESS_TAG: this_process(), "dagster/max_retries": "0"}
        partition_key = None
        if keys is None:
            tags |= {SYNC_TAG: "true"}
            partition_key = current_key(plans)
        else:
            plans = [plan for plan in plans if plan.pipeline.partitions]
            tags |= {"dagster/asset_partition_range_start": keys[0], "dagster/asset_partition_range_end": keys[1]}
        definitions = project_definitions(self._project, [pipeline_id], self._listener)
        result = definitions.resolve_job_def(dagster_name(pipeline_id, "sync")).execute_in_process(
            run_config={
                "loggers": {"console": {"config": {"log_level": "CRITICAL"}}},
                "resources": {
                    dagster_name(pipeline_id, "options"): {"config": {"full_refresh": full_refresh, "dry_run": dry_run}}
                },
            },
            instance=self._instance,
            raise_on_error=False,
            tags=tags,
            partition_key=partition_key,
            asset_selection=None if keys is None else [dg.AssetKey(plan.asset_key) for plan in plans],
        )
        for event in result.get_step_failure_events():
            failure = event.step_failure_data
            if failure.error and "Interrupt" in (failure.error.cls_name or ""):
                raise KeyboardInterrupt
            if failure.user_failure_data is None:
                raise AdapterError(f"The run stopped: {failure.error_display_string}")
        if not result.success and not result.get_step_failure_events():
            raise AdapterError(f"The run stopped: {result.get_run_failure_event().message}")
