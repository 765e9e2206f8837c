"""Tries the connections that a project or a vault describes."""

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from openetl_dagster.adapters.registry import find_adapter
from openetl_dagster.config.loader import PipelineEntry
from openetl_dagster.config.pipeline import Connector
from openetl_dagster.config.problems import ConfigError
from openetl_dagster.config.vault import Vault
from openetl_dagster.core.adapter import Adapter
from openetl_dagster.core.errors import AdapterError
from openetl_dagster.core.locks import lock_files
from openetl_dagster.core.log import check_readiness
from openetl_dagster.core.metrics import Observer
from openetl_dagster.core.plan import Plan, Side
from openetl_dagster.project.planning import source_sides, target_side
from openetl_dagster.project.project import Project


@dataclass(frozen=True)
class Trial:
    adapter: str
    # A credential's id, or the place of a source that needs none.
    subject: str
    error: AdapterError | None


def try_connections(
    config: Path, vault_path: Path | None, pipelines: list[str] | None, adapter_id: str | None, credential: str | None
) -> list[Trial]:
    try:
        adapter = find_adapter(adapter_id) if adapter_id else None
    except ValueError as error:
        raise ConfigError(f"--adapter: {error}") from None
    directory = config.resolve().parent
    vault = Vault(directory, vault_path)
    sides: list[Side[Any]] = []
    logged: list[Plan] = []
    if config.exists() or not adapter:
        project = Project.load(config, vault_path)
        for entry in map(project.entries.__getitem__, project.select(pipelines)):
            target = target_side(entry, "table")
            sides += [source_sides(entry)[0], *([target] if target.connector.credential_id else [])]
            logged += [plan for plan in project.plans[entry.pipeline.id] or _patterns(entry) if plan.reads_log]
    sides = [s for s in sides if adapter in (None, s.adapter) and credential in (None, s.connector.credential_id)]
    if adapter and not sides:
        ids = [name for name in vault.ids() if vault.entry(name).type == adapter.credential_type]
        sides = [_bare_side(adapter, name, directory) for name in ([credential] if credential else ids)]
    if not sides:
        raise ConfigError("There is nothing to try: no pipeline or vault entry fits. Check --config and --vault.")
    distinct = {(side.adapter.id, side.connector.credential_id or side.claim): side for side in sides}
    return [
        Trial(
            side.adapter.id,
            side.connector.credential_id or side.place,
            _try(side, vault) or _try_log(side, logged, vault),
        )
        for side in distinct.values()
    ]


def _patterns(entry: PipelineEntry) -> list[Plan]:
    """Before the tables are discovered, only their server can be looked at."""
    return [Plan(entry.pipeline, side.table, side, target_side(entry, "table")) for side in source_sides(entry)]


def _try_log(side: Side[Any], logged: list[Plan], vault: Vault) -> AdapterError | None:
    try:
        check_readiness([plan for plan in logged if plan.source.claim[:2] == side.claim[:2]], vault)
    except AdapterError as error:
        return error
    return None


def _bare_side(adapter: Adapter, credential_id: str, directory: Path) -> Side[Connector]:
    connector = Connector(adapter_id=adapter.id, credential_id=credential_id)
    return Side(connector, adapter, adapter.endpoints[0], adapter.config_model.model_construct(), directory, "")


def _try(side: Side[Any], vault: Vault) -> AdapterError | None:
    connection = side.connection(vault)
    try:
        with lock_files(side.local_files, Observer()):
            if side.endpoint.action == "upload":
                with closing(side.adapter.open_target(connection)) as target:
                    target.check(side.table)
            else:
                with closing(side.adapter.open_source(connection)) as source:
                    source.check()
    except AdapterError as error:
        return error
    return None
