"""`openetl status`."""

from dataclasses import asdict
from datetime import timedelta
from typing import Annotated, Any

import typer

from openetl_dagster.cli.options import DEFAULT_CONFIG, Config, Debug, Json, Pipelines, VaultPath


def status(
    pipelines: Pipelines = None,
    prometheus: Annotated[bool, typer.Option("--prometheus", help="Print Prometheus metrics.")] = False,
    serve: Annotated[int | None, typer.Option(metavar="PORT", min=1, max=65535, help="Serve those metrics.")] = None,
    host: Annotated[str, typer.Option(help="The address to serve on.")] = "127.0.0.1",
    config: Config = DEFAULT_CONFIG,
    vault: VaultPath = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Show each asset's last run, lag, rows and rejects."""
    from openetl_dagster.cli.output import FAILED, print_json, print_table, say
    from openetl_dagster.orchestration.instance import dagster_home, open_instance
    from openetl_dagster.orchestration.monitoring.status import AssetStatus, asset_statuses
    from openetl_dagster.project.project import Project

    def look() -> list[AssetStatus]:
        project = Project.load(config, vault)
        plans = [plan for name in project.select(pipelines) for plan in project.plans[name]]
        with open_instance(dagster_home(project)) as instance:
            return asset_statuses(plans, project.open_vault(), instance)

    statuses = look()
    if prometheus or serve:
        _export(look if serve else lambda: statuses, host, serve)
        return
    ok = not any(one.last_run == "failure" or one.problem for one in statuses)
    for problem in dict.fromkeys(one.problem for one in statuses if one.problem):
        say("warning", problem)
    if as_json:
        print_json({"ok": ok, "assets": list(map(asdict, statuses))})
    else:
        rows = [
            (one.key, one.last_run, one.last_run_at, _span(one.lag_seconds), one.rows, one.loaded_count, one.rejects)
            for one in statuses
        ]
        print_table(["Asset", "Last run", "At", "Lag", "Rows", "Last loaded", "Rejects"], rows)
    if not ok:
        raise typer.Exit(FAILED)


def _span(seconds: int | None) -> timedelta | None:
    return None if seconds is None else timedelta(seconds=seconds)


def _export(look: Any, host: str, port: int | None) -> None:
    from prometheus_client import generate_latest, start_http_server

    from openetl_dagster.cli.output import say
    from openetl_dagster.config.problems import ConfigError
    from openetl_dagster.orchestration.monitoring.prometheus import registry_of

    if port is None:
        print(generate_latest(registry_of(look)).decode(), end="")
        return
    try:
        _, thread = start_http_server(port, host, registry_of(look))
    except OSError as error:
        raise ConfigError(f"Cannot serve on {host}:{port}: {error.strerror}.") from None
    say("note", f"Serving metrics at http://{host}:{port}/metrics. Ctrl-C stops it.")
    thread.join()
