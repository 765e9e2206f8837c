"""`openetl adapters list`, `show` and `new`."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument

from openetl_dagster.cli.options import Json
from openetl_dagster.cli.output import print_json, print_table
from openetl_dagster.config.problems import as_config_error


def list_(as_json: Json) -> None:
    """List the installed adapters."""
    from openetl_dagster.adapters.registry import all_adapters
    from openetl_dagster.project.reference import describe_adapter

    adapters = all_adapters().values()
    if as_json:
        print_json({"adapters": list(map(describe_adapter, adapters))})
    else:
        rows = [(one.id, one.name, one.category, ", ".join(one.actions), one.credential_type) for one in adapters]
        print_table(["Id", "Name", "Category", "Actions", "Credential"], rows)


def show(adapter_id: Annotated[str, Argument(metavar="ID", help="The adapter.")], as_json: Json) -> None:
    """Show an adapter's endpoints, config keys and credential keys."""
    from openetl_dagster.adapters.registry import find_adapter
    from openetl_dagster.engine.modes import write_modes
    from openetl_dagster.project.reference import adapter_tables, describe_adapter

    with as_config_error():
        adapter = find_adapter(adapter_id)
    if as_json:
        print_json(describe_adapter(adapter))
        return
    print(f"{adapter.name} ({adapter.id}): {adapter.category}")
    print(f"Write modes: {', '.join(write_modes(adapter)) or 'none'}")
    for headings, rows in adapter_tables(adapter):
        print()
        print_table(headings, rows)


def new(
    *,
    adapter_id: Annotated[str, Argument(metavar="ID", help="Its id, such as acme or acme-crm.")],
    directory: Annotated[Path | None, Argument(metavar="[DIR]", help="Where it goes. By default, openetl-ID.")] = None,
    as_json: Json,
) -> None:
    """Write an installable adapter package, with a working example and its tests."""
    from openetl_dagster.project.scaffold import scaffold

    directory = directory or Path(f"openetl-{adapter_id}")
    written = scaffold(adapter_id, directory)
    if as_json:
        print_json({"ok": True, "directory": str(directory), "files": list(map(str, written))})
        return
    for path in written:
        print(f"Wrote {path}")
    print(f"Next: cd {shlex.quote(str(directory))} && pip install -e '.[test]' && pytest")
