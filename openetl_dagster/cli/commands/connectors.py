"""`openetl connectors install` and `test`."""

from pathlib import Path
from typing import Annotated

import typer

from openetl_dagster.cli.options import Config, Debug, Json, Pipelines
from openetl_dagster.cli.output import exit_unless, print_json, print_table, say
from openetl_dagster.config.problems import ConfigError


def install(
    *,
    pipelines: Pipelines,
    config: Config,
    reinstall: Annotated[bool, typer.Option("--reinstall", help="Also those that are installed already.")] = False,
    as_json: Json,
    debug: Debug,
) -> None:
    """Install each connector's `package` into an environment of its own. No other command downloads one."""
    from openetl_dagster.adapters.connectors import environments
    from openetl_dagster.adapters.connectors.config import ConnectorConfig
    from openetl_dagster.project.planning import source_sides
    from openetl_dagster.project.project import Project

    # This reads no secret, so that the command can run while an image is built.
    project = Project(config)
    if project.fixed_errors:
        raise ConfigError(project.fixed_errors)
    wanted = {}
    for entry in map(project.entries.__getitem__, project.select(pipelines)):
        if unset := [one for one in project.unset_variables(entry.pipeline.id) if {"package", "python"} & {*one.key}]:
            raise ConfigError(unset)
        entries = [entry, *map(entry.for_table, entry.pipeline.overrides)]
        for side in (side for one in entries for side in source_sides(one)):
            if isinstance(side.config, ConnectorConfig) and side.config.package:
                wanted[environments.home_of(side.config, project.directory)] = side.config
    rows = []
    for home, connector in wanted.items():
        say("note", f"Preparing {connector.label}.")
        is_new = environments.install(connector, project.directory, again=reinstall)
        environments.command_of(connector, project.directory)
        rows.append((connector.label, "installed" if is_new else "present", str(home.relative_to(project.directory))))
    if as_json:
        print_json({"ok": True, "connectors": [dict(zip(("name", "status", "path"), r, strict=True)) for r in rows]})
    elif rows:
        print_table(["Connector", "Status", "Environment"], rows)
    else:
        print("No pipeline names a package, so there is nothing to install.")


def test(
    *,
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="What starts the Airbyte source.")],
    config: Annotated[Path, typer.Option(help="Airbyte's test configuration.")] = Path("acceptance-test-config.yml"),
    as_json: Json,
    debug: Debug,
) -> None:
    """Run the acceptance checks on any Airbyte source."""
    from openetl_dagster.testing.acceptance import run_acceptance

    results = run_acceptance(command, config)
    ok = all(result.status != "failed" for result in results)
    if as_json:
        print_json({"ok": ok, "checks": results})
    else:
        print_table(["Check", "Result", "Why"], [(one.check, one.status, "\n".join(one.reasons)) for one in results])
    exit_unless(ok)
