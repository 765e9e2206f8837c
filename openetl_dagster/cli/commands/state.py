"""`openetl state show` and `reset`."""

from dataclasses import replace
from typing import Annotated

import typer

from openetl_dagster.cli.options import (
    DEFAULT_CONFIG,
    Config,
    Debug,
    Json,
    Pipelines,
    Tables,
    VaultPath,
    open_project,
    targets,
)

app = typer.Typer(help="Inspect or clear watermarks and checkpoints.", no_args_is_help=True, rich_markup_mode=None)


@app.command()
def show(
    pipelines: Pipelines = None,
    table: Tables = None,
    config: Config = DEFAULT_CONFIG,
    vault: VaultPath = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Show each table's last sync, watermark and checkpoint."""
    from openetl_dagster.cli.output import Narrator, print_json, print_table
    from openetl_dagster.engine.connections import state_of
    from openetl_dagster.engine.extract.log import position_of
    from openetl_dagster.engine.sync.state import describe_state

    assets = []
    for plan, target in targets(config, vault, pipelines, table, read_only=True):
        position = position_of(state_of(plan, target))
        assets.append(describe_state(plan, target, Narrator()) | ({"watermark": position.place} if position else {}))
    if as_json:
        print_json({"ok": True, "assets": assets})
    else:
        headings = ["Asset", "Target", "Mode", "Last sync", "Watermark", "Waits for open transactions", "Rows staged"]
        print_table(headings, [list(asset.values()) for asset in assets])


@app.command()
def reset(
    pipelines: Pipelines = None,
    table: Tables = None,
    take_over: Annotated[bool, typer.Option("--take-over", help="Also take tables from other pipeline ids.")] = False,
    config: Config = DEFAULT_CONFIG,
    vault: VaultPath = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Forget watermarks and checkpoints, so that the next sync reads everything. No row is deleted.

    A replication slot is dropped with its last table.
    """
    from openetl_dagster.cli.output import Narrator, print_json
    from openetl_dagster.engine.connections import state_of
    from openetl_dagster.engine.extract.log import consumer_of, release
    from openetl_dagster.engine.sync.state import reset_state
    from openetl_dagster.types.errors import AdapterError

    keys, secrets = [], open_project(config, vault, pipelines)[0].open_vault()
    for plan, target in targets(config, vault, pipelines, table):
        consumer = consumer_of(plan, target.connection, state_of(plan, target))
        reset_state(plan, target, Narrator(), take_over=take_over)
        if plan.source.adapter.capabilities.log and (plan.reads_log or consumer.last):
            try:
                release(plan, replace(plan.source.connection(secrets), observer=Narrator()), consumer)
            except AdapterError as error:
                said = f"{plan.label} is reset, but the source may still keep its log. {error.message}"
                raise AdapterError(f"{said} Then reset it again.", error.code) from None
        keys.append(plan.label)
    if as_json:
        print_json({"ok": True, "assets": [{"key": key} for key in keys]})
    else:
        print("\n".join(f"Reset {key}." for key in keys))


@app.command()
def share(config: Config = DEFAULT_CONFIG, debug: Debug = False) -> None:
    """Copy this machine's tokens and record of sent rows into the store at OPENETL_STORE_URL."""
    from contextlib import closing

    from openetl_dagster.config.problems import ConfigError
    from openetl_dagster.runtime.store import is_shared, open_store
    from openetl_dagster.runtime.store.base import STORE_URL
    from openetl_dagster.runtime.store.local import LocalStore

    folder = config.resolve().parent / ".openetl"
    if not is_shared() or not folder.is_dir():
        raise ConfigError(f"Set {STORE_URL}." if folder.is_dir() else f"There is no {folder}. Pass --config.")
    with closing(LocalStore(folder)) as local, closing(open_store(folder.parent)) as shared:
        print(f"Copied {local.copy_to(shared):,} entries.")
