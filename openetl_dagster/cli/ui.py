"""`openetl ui`."""

import os
import signal
import socket
import sys
from typing import Annotated

import typer

from openetl_dagster.cli.options import DEFAULT_CONFIG, Config, Debug, VaultPath

HOST = "127.0.0.1"


def ui(
    config: Config = DEFAULT_CONFIG,
    vault: VaultPath = None,
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port to serve on.")] = 3000,
    debug: Debug = False,
) -> None:
    """Serve Dagster's UI and daemon on this machine only, with the history of `run`."""
    import orjson

    from openetl_dagster.cli.output import Narrator, say
    from openetl_dagster.config.problems import ConfigError
    from openetl_dagster.core.errors import AdapterError
    from openetl_dagster.orchestration.instance import dagster_home, open_instance
    from openetl_dagster.project.discovery import discover
    from openetl_dagster.project.project import Project

    project = Project.load(config, vault)
    try:
        socket.create_server((HOST, port)).close()
    except OSError as error:
        raise ConfigError(
            f"Cannot serve on port {port}: {os.strerror(error.errno or 0)}. Pass another --port."
        ) from None
    for pipeline_id in [name for name, plans in project.plans.items() if not plans]:
        try:
            discover(project, pipeline_id, Narrator(), columns=True)
        except (AdapterError, ConfigError) as error:
            say("warning", f"{pipeline_id} has no assets yet: {error}")
    home = dagster_home(project)
    open_instance(home).dispose()
    location = {"module_name": "openetl_dagster.orchestration.location", "location_name": "openetl"}
    workspace = home / "openetl-workspace.yaml"
    workspace.write_bytes(orjson.dumps({"load_from": [{"python_module": location}]}))
    environment = {
        **os.environ,
        "DAGSTER_HOME": str(home),
        "DAGSTER_DISABLE_TELEMETRY": "true",
        "OPENETL_CONFIG": str(project.path),
        "OPENETL_VAULT": str(project.vault_path or ""),
    }
    say("note", f"Starting Dagster at http://{HOST}:{port}. Ctrl-C stops it.")
    # A script that starts us in the background turns SIGINT off, and Dagster stops its children with that signal.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    options = ["--workspace", str(workspace), "--host", HOST, "--port", str(port), "--log-level", "warning"]
    quiet = ["-W", "ignore:Function `dev_command` is superseded"]
    os.execve(sys.executable, [sys.executable, *quiet, "-m", "dagster", "dev", *options], environment)
