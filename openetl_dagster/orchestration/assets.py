"""One asset for each plan, and one for the source that it reads."""

import hashlib
import re
from typing import Any

import dagster as dg

from openetl_dagster.core.plan import Plan
from openetl_dagster.orchestration.metadata import COLUMN_SCHEMA, table_schema
from openetl_dagster.orchestration.resources import OpenETLSource
from openetl_dagster.project.catalog import CatalogTable


def dagster_name(pipeline_id: str, suffix: str) -> str:
    return f"{pipeline_id.replace('-', '_')}_{suffix}"


def source_spec(plan: Plan, table: CatalogTable | None) -> dg.AssetSpec:
    known = {COLUMN_SCHEMA: table_schema(table.columns, table.primary_key)} if table and table.columns else {}
    return dg.AssetSpec(
        [plan.pipeline.id, "source", plan.name],
        description=f"{plan.source.adapter.name}: {plan.source.place}",
        group_name=_group(plan),
        kinds={plan.source.adapter.image},
        metadata=known,
    )


def sync_asset(plan: Plan, upstream: dg.AssetKey) -> dg.AssetsDefinition:
    key, source_key = dg.AssetKey(plan.key), dagster_name(plan.pipeline.id, "source")
    out = dg.AssetOut(
        key=key,
        io_manager_key=dagster_name(plan.pipeline.id, "target"),
        description=plan.pipeline.description or f"{plan.target.adapter.name}: {plan.target.place}",
        group_name=_group(plan),
        kinds={plan.source.adapter.image, plan.target.adapter.image},
        metadata={"dagster/table_name": plan.target.place},
    )

    # Not `deps`, which makes a Python name of the key, and so fails on a table with a space in its name.
    ins = {"upstream": dg.AssetIn(key=upstream, dagster_type=dg.Nothing)}

    @dg.multi_asset(name=_op_name(plan), outs={"result": out}, ins=ins, required_resource_keys={source_key})
    def sync(context: dg.AssetExecutionContext) -> Any:
        source: OpenETLSource = getattr(context.resources, source_key)
        return source.extract(key)

    return sync


def _group(plan: Plan) -> str:
    return plan.pipeline.id.replace("-", "_")


def _op_name(plan: Plan) -> str:
    plain = re.sub(r"[^A-Za-z0-9_]", "_", plan.name)
    if plain != plan.name or "__" in plain or plain.startswith("_"):
        plain = f"{plain[:60]}_{hashlib.sha256(plan.label.encode()).hexdigest()[:8]}"
    return dagster_name(plan.pipeline.id, f"_{plain}")
