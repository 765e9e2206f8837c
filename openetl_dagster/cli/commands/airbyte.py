"""`openetl airbyte`."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from openetl_dagster.cli.options import Debug
from openetl_dagster.cli.output import exit_unless


class Command(StrEnum):
    spec = "spec"
    check = "check"
    discover = "discover"
    read = "read"


def airbyte(
    *,
    adapter_id: Annotated[str, typer.Argument(metavar="ADAPTER", help="The adapter to serve.")],
    command: Annotated[Command, typer.Argument(metavar="spec|check|discover|read", help="As in Airbyte's protocol.")],
    config: Annotated[Path | None, typer.Option(help="JSON: the credential's fields and the config keys.")] = None,
    catalog: Annotated[Path | None, typer.Option(help="JSON: the configured catalog, for read.")] = None,
    state: Annotated[Path | None, typer.Option(help="JSON: the states of the last read.")] = None,
    debug: Debug,
) -> None:
    """Act as an Airbyte source: `spec`, `check`, `discover` or `read`."""
    from openetl_dagster.serving.commands import Files, serve

    exit_unless(serve(adapter_id, command, Files(config, catalog, state), sys.stdout.buffer, debug=debug))
