"""A language model writes an output's flow, one operation at a time. This module imports the rest lazily."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from openetl_dagster.flows.job import Job
    from openetl_dagster.runtime.observer import Observer


def generate_missing(job: "Job", observer: "Observer") -> None:
    """Saves a flow at `job.flow_path`, unless one is there, or raises AdapterError and saves nothing."""
    if job.flow_path.exists():
        return
    from openetl_dagster.flows.generation.saving import save_flow
    from openetl_dagster.flows.generation.settings import read_settings
    from openetl_dagster.flows.generation.writer import write_flow

    save_flow(job, write_flow(job, read_settings(job.inputs.directory), observer), observer)
