"""The entry point: gathers the commands, and turns errors into messages and exit statuses."""

import atexit
import gc
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from openetl_dagster.cli.commands import (
    adapters,
    airbyte,
    auth,
    connectors,
    copy,
    decrypt,
    generate,
    inspect,
    rejects,
    run,
    schema,
    start,
    state,
    status,
    ui,
    uploads,
    verify,
)

app = typer.Typer(
    name="openetl",
    help="Sync databases, files and APIs through Dagster. Try: openetl demo",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_COMMANDS: list[Callable[..., None]] = [
    *(start.demo, start.init, run.run, ui.ui, status.status, verify.verify, copy.copy),
    *(inspect.validate, inspect.test_connection, inspect.discover),
    *(generate.generate, auth.auth, decrypt.decrypt, airbyte.airbyte, schema.schema),
]
for command in _COMMANDS:
    app.command()(command)
for group in (adapters, state, rejects, uploads, connectors):
    app.add_typer(group.app, name=group.__name__.rpartition(".")[2])


def _version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"openetl {version('openetl-dagster')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Show the version.")] = False,
    debug: Annotated[bool, typer.Option("--debug", help="Show tracebacks.")] = False,
) -> None:
    pass


def main() -> None:
    # Start-up and each batch of records make many objects, which the default would look through again and again.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    try:
        app()
    except Exception as error:
        from openetl_dagster.cli.output import report_fatal

        sys.exit(report_fatal(error))
