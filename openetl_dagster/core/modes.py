"""The rules for write modes: which applies, and when a table may be touched."""

import pyarrow as pa

from openetl_dagster.config.pipeline import Mode, Upsert
from openetl_dagster.core.errors import AdapterError, invalid_config
from openetl_dagster.core.plan import Plan
from openetl_dagster.core.target import Load, TableStatus
from openetl_dagster.core.types import require_column


def write_mode(plan: Plan) -> Mode:
    target = plan.target.connector
    if target.mode:
        return target.mode
    if target.upsert:
        return "upsert"
    return (plan.target.endpoint.mode if target.endpoint_id else None) or "replace"


def plan_load(plan: Plan, schema: pa.Schema, primary_key: tuple[str, ...], status: TableStatus) -> Load:
    target, mode = plan.target.connector, write_mode(plan)
    upsert = target.upsert or Upsert()
    for other in status.states.values():
        if other.pipeline != plan.pipeline.id and not (other.shared and target.shared):
            raise invalid_config(
                f'{plan.target.place} is written by pipeline "{other.pipeline}". '
                "Give this one another target table, or set target.shared: true in both."
            )
    may_delete = status.owned or target.mode is not None
    if mode == "replace" and not may_delete:
        raise not_ours(plan.target.place)
    if not set(primary_key) <= set(schema.names):
        primary_key = ()
    keys = tuple(require_column(schema.names, key, "target.upsert.keys") for key in upsert.keys) or primary_key
    if mode == "upsert" and not keys:
        raise invalid_config("upsert needs a key, and these columns have no primary key. Set target.upsert.keys.")
    updated = [require_column(schema.names, name, "target.upsert.update_fields") for name in upsert.update_fields or ()]
    return Load(
        table=plan.target.table,
        pipeline=plan.pipeline.id,
        schema=schema,
        mode=mode,
        keys=keys,
        unique=bool(primary_key) and set(primary_key) <= set(keys),
        update_fields=tuple(updated) or None,
        on_conflict=upsert.on_conflict,
        owned=status.owned,
        may_delete=may_delete,
        frozen=plan.pipeline.schema_changes == "freeze",
    )


def not_ours(place: str) -> AdapterError:
    return invalid_config(
        f"{place} exists and no pipeline created it, so its rows are not deleted by default. "
        "Set target.mode to replace (all rows go), append (rows are added) or upsert (rows are merged by key)."
    )
