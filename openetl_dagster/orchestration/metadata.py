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
    outcome = result.outcome
    return {
        **({} if outcome.total is None else {"dagster/row_count": outcome.total}),
        COLUMN_SCHEMA: table_schema({field.name: type_name(field) for field in outcome.schema}, result.keys),
        "dagster/table_name": plan.target.place,
        "mode": result.mode,
        "path": "passthrough" if result.passthrough else "arrow",
        **result.metrics.to_json(),
        **({"schema_changes": "; ".join(outcome.changes)} if outcome.changes else {}),
    }
