"""The rules for write modes: which applies, and when a table may be touched."""

from dataclasses import replace

from openetl_dagster.config.filters import conditions
from openetl_dagster.config.pipeline import Mode, Upsert
from openetl_dagster.core.errors import AdapterError, invalid_config
from openetl_dagster.core.plan import Plan
from openetl_dagster.core.selection import Request, Selection
from openetl_dagster.core.source import ORIGIN, Shape
from openetl_dagster.core.target import Load, TableStatus
from openetl_dagster.core.types import require_column
from openetl_dagster.core.windows import Layout


def write_mode(plan: Plan, *, has_key: bool) -> Mode:
    target = plan.target.connector
    if target.mode:
        return target.mode
    if target.upsert or (plan.pipeline.cdc and has_key):
        return "upsert"
    if plan.pipeline.cdc:
        return "append"
    return (plan.target.endpoint.mode if target.endpoint_id else None) or "replace"


def check_writers(plan: Plan, status: TableStatus) -> None:
    for other in status.states.values():
        if other.pipeline != plan.pipeline.id and not (other.shared and plan.target.connector.shared):
            raise invalid_config(
                f'{plan.target.place} is written by pipeline "{other.pipeline}". Choose another target table, or set '
                "target.shared: true in both. If that is this pipeline's old id, run `openetl state reset --take-over`."
            )


def plan_load(
    plan: Plan, shape: Shape, status: TableStatus, request: Request, selection: Selection, *, current: bool
) -> Load:
    """`shape` is of the rows as they reach the target. `current` says that the source holds no stale versions."""
    target, cdc, names = plan.target.connector, plan.pipeline.cdc, shape.schema.names
    upsert = target.upsert or Upsert()
    # Which files happen to be new must not decide the mode.
    has_key = bool(shape.primary_key) and set(shape.primary_key) <= set(names) and ORIGIN not in names
    primary_key = shape.primary_key if has_key else ()
    keys = tuple(require_column(names, key, "target.upsert.keys") for key in upsert.keys) or primary_key
    mode = write_mode(plan, has_key=has_key)
    if mode == "upsert" and not keys:
        raise invalid_config("upsert needs a key, and these columns have no primary key. Set target.upsert.keys.")
    if mode != "upsert" and cdc and (cdc.include_deletes or cdc.soft_delete_column):
        raise invalid_config("Following deletes needs a key, and the source has none. Set target.upsert.keys.")
    unique = bool(primary_key) and set(primary_key) <= set(keys)
    updated = [require_column(names, name, "target.upsert.update_fields") for name in upsert.update_fields or ()]
    version = selection.tracking_column if selection.tracking_column in names else None
    load = Load(
        table=plan.target.table,
        pipeline=plan.pipeline.id,
        schema=shape.schema,
        mode=mode,
        keys=keys,
        unique=unique,
        update_fields=tuple(updated) or None,
        on_conflict=upsert.on_conflict,
        # Under the lock, a later read of a current source is the newer version, whatever its stamp says.
        version=None if unique and current and not target.shared else version,
        layout=Layout.of(plan.pipeline, shape.schema),
        owned=status.owned,
        may_delete=status.owned or target.mode is not None,
        frozen=plan.pipeline.schema_changes == "freeze" and not request.full_refresh,
    )
    load = _within(load, plan, request, selection, version)
    if load.clears and not load.may_delete:
        raise not_ours(plan.target.place)
    return load


def _within(load: Load, plan: Plan, request: Request, selection: Selection, version: str | None) -> Load:
    """Says which of the table's rows the load stands for."""
    cdc, shared, names = plan.pipeline.cdc, plan.target.connector.shared, load.schema.names
    window = selection.range if request.window else None
    if request.full_refresh and not shared:
        return replace(load, clears=True)
    if cdc is None:
        replaces = window is not None and not shared
        if load.mode == "upsert":
            return replace(load, scope=window, prunes=replaces)
        return replace(load, scope=window, clears=replaces or load.mode == "replace")
    if load.mode == "upsert":
        return replace(load, scope=window, prunes=cdc.include_deletes)
    for condition in conditions(selection.range):
        require_column(names, condition.field, "append with cdc keeps each row once by its tracking column")
    assert selection.progress is not None
    # A column that was added later is NULL in the rows that arrived before it, so it cannot tell them apart.
    known = tuple(name for name in selection.progress.identity or names if name in names) or tuple(names)
    return replace(load, scope=selection.range, identity=(*load.keys, version) if load.keys and version else known)


def not_ours(place: str) -> AdapterError:
    return invalid_config(
        f"{place} exists and no pipeline created it, so its rows are not deleted by default. "
        "Set target.mode to replace (all rows go), append (rows are added) or upsert (rows are merged by key)."
    )
