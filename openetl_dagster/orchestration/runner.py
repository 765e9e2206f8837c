"""Runs pipelines' jobs in this process, recording them in the project's Dagster instance."""

import dagster as dg

from openetl_dagster.core.errors import AdapterError
from openetl_dagster.orchestration.assets import dagster_name
from openetl_dagster.orchestration.definitions import project_definitions
from openetl_dagster.orchestration.instance import dagster_home, open_instance
from openetl_dagster.orchestration.runtime import RunListener
from openetl_dagster.project.project import Project


class Runner:
    def __init__(self, project: Project, listener: RunListener) -> None:
        self._project, self._listener = project, listener
        self._instance = open_instance(dagster_home(project))

    def close(self) -> None:
        self._instance.dispose()

    def run(self, pipeline_id: str) -> None:
        definitions = project_definitions(self._project, [pipeline_id], self._listener)
        result = definitions.resolve_job_def(dagster_name(pipeline_id, "sync")).execute_in_process(
            run_config={"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}},
            instance=self._instance,
            raise_on_error=False,
        )
        if not result.success and not any(_is_ours(event) for event in result.get_step_failure_events()):
            events = [event.message for event in result.all_events if event.is_failure]
            raise AdapterError(f"The run stopped: {events[0] if events else 'no reason was given'}")


def _is_ours(event: dg.DagsterEvent) -> bool:
    """Whether the listener has heard of this failure."""
    return event.step_failure_data.user_failure_data is not None
