"""The entry point: gathers the commands, and turns errors into messages and exit statuses."""

import sys
from typing import Annotated

import typer

from openetl_dagster.cli import adapters, copy, decrypt, inspect, rejects, run, start, state, ui

app = typer.Typer(
    name="openetl",
    help="Sync databases and files through Dagster. Try: openetl demo",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (start.demo, start.init, run.run, ui.ui, inspect.validate, inspect.test_connection, inspect.discover):
    app.command()(command)
app.command()(copy.copy)
app.add_typer(adapters.app, name="adapters")
app.add_typer(state.app, name="state")
app.add_typer(rejects.app, name="rejects")
app.command()(decrypt.decrypt)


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
    try:
        app()
    except Exception as error:
        from openetl_dagster.cli.output import report_fatal

        sys.exit(report_fatal(error))
