"""A flow as the source of its output's plan. Users never name this adapter."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import PrivateAttr

from openetl_dagster.config.problems import KeyPath
from openetl_dagster.core.adapter import Action, Adapter, AdapterConfig, Capabilities, Category, Connection, Endpoint
from openetl_dagster.core.plan import Plan
from openetl_dagster.flows.job import Job


class FlowConfig(AdapterConfig):
    _job: Job = PrivateAttr()

    @classmethod
    def of(cls, job: Job) -> "FlowConfig":
        config = cls()
        config._job = job
        return config

    @property
    def job(self) -> Job:
        return self._job

    def source_tables(self, endpoint: str) -> list[str]:
        return [self.job.name]

    def place(self, directory: Path, table: str, action: Action) -> str:
        path = self.job.flow_path
        return str(path.relative_to(directory) if path.is_relative_to(directory) else path)

    def local_files(self, directory: Path, table: str, action: Action) -> list[Path]:
        # These files are locked together with the target's, so that two runs never wait for each other.
        return [file for one in self.job.reads if one.side for file in one.side.local_files if file.exists()]

    def other_connections(self) -> list[tuple[Connection[Any], int]]:
        # Inputs are read one at a time, so each credential needs only as many connections as its largest input.
        inputs = sorted(self.job.reads, key=lambda one: one.connections)
        uses = {side.connector.credential_id: (side, one.connections) for one in inputs if (side := one.side)}
        vault = self.job.inputs.open_vault()
        return [(side.connection(vault), count) for credential, (side, count) in uses.items() if credential]


def job_of(plan: Plan) -> Job | None:
    return plan.source.config.job if isinstance(plan.source.config, FlowConfig) else None


def _rules(plan: Plan) -> Iterator[tuple[KeyPath, str]]:
    if plan.pipeline.error_handling.on_error != "fail":
        yield ("error_handling", "on_error"), "a bad row stops a flow. Sync the input with a pipeline that skips them."


ADAPTER = Adapter(
    id="flow",
    name="Flow",
    type="file",
    category=Category.DEVELOPER,
    image="polars",
    config_model=FlowConfig,
    endpoints=(Endpoint("run", "download", "The rows of a flow."),),
    capabilities=Capabilities(),
    source="openetl_dagster.flows.source:FlowSource",
    source_rules=_rules,
)
