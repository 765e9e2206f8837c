"""Arguments that several commands take."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from openetl_dagster.core.plan import Plan
    from openetl_dagster.core.target import Target
    from openetl_dagster.project.project import Project

DEFAULT_CONFIG = Path("openetl.yaml")

Config = Annotated[Path, typer.Option("--config", "-c", envvar="OPENETL_CONFIG", help="The configuration file.")]
VaultPath = Annotated[
    Path | None,
    typer.Option("--vault", envvar="OPENETL_VAULT", help="The vault. By default, vault.yaml beside the configuration."),
]
Pipelines = Annotated[list[str] | None, typer.Argument(help="Pipeline ids. By default, all.", show_default=False)]
Tables = Annotated[list[str] | None, typer.Option("--table", help="Only this table. May be repeated.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Debug = Annotated[bool, typer.Option("--debug", help="Show tracebacks.")]


def open_project(config: Path, vault: Path | None, pipelines: list[str] | None) -> "tuple[Project, list[str]]":
    """The project and the chosen pipelines, which have all that they need to connect."""
    from openetl_dagster.config.problems import ConfigError
    from openetl_dagster.project.project import Project

    if not config.exists():
        raise ConfigError(f"There is no {config}. Pass --config, or start a project with `openetl init`.")
    project = Project(config, vault)
    # An out-of-date catalog can be the cause of an error, so pipelines with patterns are judged after its refresh.
    if project.fixed_errors:
        raise ConfigError(project.errors)
    chosen = project.select(pipelines)
    if problems := project.secret_problems(chosen):
        raise ConfigError(problems)
    return project, chosen


def targets(
    config: Path, vault: Path | None, pipelines: list[str] | None, tables: list[str] | None, *, read_only: bool = False
) -> "Iterator[tuple[Plan, Target[Any]]]":
    from openetl_dagster.cli.output import Narrator
    from openetl_dagster.config.problems import ConfigError, suggest
    from openetl_dagster.engine.connections import opened_target

    project, chosen = open_project(config, vault, pipelines)
    plans = [plan for pipeline_id in chosen for plan in project.plans[pipeline_id]]
    names = [plan.name for plan in plans]
    for name in set(tables or ()) - set(names):
        raise ConfigError(f'--table: there is no "{name}". {suggest(name, names)}')
    for plan in plans:
        if not tables or plan.name in tables:
            connection = replace(plan.target.connection(project.open_vault()), read_only=read_only)
            with opened_target(plan, connection, Narrator()) as target:
                yield plan, target
