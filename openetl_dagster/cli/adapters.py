"""`openetl adapters list` and `show`."""

from typing import Annotated

import typer

from openetl_dagster.cli.options import Json

app = typer.Typer(help="Describe the adapters.", no_args_is_help=True, rich_markup_mode=None)


@app.command("list")
def list_adapters(as_json: Json = False) -> None:
    """List the installed adapters."""
    from openetl_dagster.adapters.registry import all_adapters
    from openetl_dagster.cli.output import print_json, print_table
    from openetl_dagster.project.reference import describe_adapter

    adapters = all_adapters().values()
    if as_json:
        print_json({"adapters": list(map(describe_adapter, adapters))})
    else:
        rows = [(one.id, one.name, one.category, ", ".join(one.actions), one.credential_type) for one in adapters]
        print_table(["Id", "Name", "Category", "Actions", "Credential"], rows)


@app.command()
def show(adapter_id: Annotated[str, typer.Argument(metavar="ID", help="The adapter.")], as_json: Json = False) -> None:
    """Show an adapter's endpoints, config keys and credential keys."""
    from openetl_dagster.adapters.registry import find_adapter
    from openetl_dagster.cli.output import print_json, print_table
    from openetl_dagster.config.problems import ConfigError
    from openetl_dagster.project.reference import adapter_tables, describe_adapter

    try:
        adapter = find_adapter(adapter_id)
    except ValueError as error:
        raise ConfigError(str(error)) from None
    if as_json:
        print_json(describe_adapter(adapter))
        return
    print(f"{adapter.name} ({adapter.id}): {adapter.category}")
    print(f"Write modes: {', '.join(adapter.capabilities.modes) or 'none'}")
    for headings, rows in adapter_tables(adapter):
        print()
        print_table(headings, rows)
