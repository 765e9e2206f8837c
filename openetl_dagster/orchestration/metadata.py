"""What the Dagster UI shows about an asset."""

from collections.abc import Collection, Mapping
from typing import Any

import dagster as dg

from openetl_dagster.core.plan import Plan
from openetl_dagster.core.sync import Result
from openetl_dagster.core.types import type_name

COLUMN_SCHEMA = "dagster/column_schema"


def table_schema(columns: Mapping[str, str], keys: Collection[str]) -> dg.TableSchema:
    return dg.TableSchema(
        [dg.TableColumn(name, type_, description="Key" if name in keys else None) for name, type_ in columns.items()]
    )


def result_metadata(plan: Plan, result: Result) -> dict[str, Any]:
    outcome, progress = result.outcome, result.state.progress
    columns = outcome and {field.name: type_name(field) for field in outcome.schema}
    entries = {
        "dagster/row_count": outcome and outcome.total,
        COLUMN_SCHEMA: columns and table_schema(columns, result.state.keys),
        "dagster/table_name": plan.target.place,
        "mode": result.state.mode,
        "path": "passthrough" if result.passthrough else "arrow",
        "watermark": progress and progress.watermark,
        "schema_changes": "; ".join(outcome.changes) if outcome and outcome.changes else None,
        **result.metrics.to_json(),
    }
    return {key: value for key, value in entries.items() if value is not None}
