"""A synced table as the frame that a downstream asset asks for."""

from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

import pyarrow as pa

from openetl_dagster.core.adapter import Connection
from openetl_dagster.core.partitions import Partitioning, Window
from openetl_dagster.core.plan import Plan
from openetl_dagster.core.query import Query
from openetl_dagster.engine.sync.state import opened_target
from openetl_dagster.runtime.observer import Observer
from openetl_dagster.sql.duckdb.filtering import read
from openetl_dagster.types.casting import cast_batch
from openetl_dagster.types.columns import require_column, select_fields
from openetl_dagster.types.errors import invalid_config
from openetl_dagster.types.frames import to_pandas, to_polars


def load_frame(
    plan: Plan, connection: Connection[Any], wanted: Any, columns: Sequence[str], window: Window | None
) -> Any:
    kind = "pandas.DataFrame" if wanted is Any else f"{wanted.__module__.partition('.')[0]}.{wanted.__name__}"
    converters: dict[str, Callable[[pa.Table], Any]] = {
        "pandas.DataFrame": to_pandas,
        "polars.DataFrame": to_polars,
        "polars.LazyFrame": lambda table: to_polars(table).lazy(),
        "pyarrow.Table": lambda table: table,
    }
    if kind not in converters:
        raise invalid_config(
            f"A table cannot be loaded as {kind}. Annotate the input as one of {', '.join(converters)}."
        )
    return converters[kind](_read_table(plan, connection, columns, window))


def _read_table(plan: Plan, connection: Connection[Any], columns: Sequence[str], window: Window | None) -> pa.Table:
    side = plan.target
    with opened_target(plan, connection, Observer()) as target, closing(target.reader()) as source:
        whole = source.describe(side.table).schema
        fields = tuple(require_column(whole.names, name, "columns") for name in columns) or tuple(whole.names)
        layout = window and Partitioning.of(plan.pipeline, whole)
        query = Query(side.table, fields, layout.filter(window, whole) if layout and window else None)
        schema = select_fields(source.snapshot(query).schema, query.fields)
        plain = pa.schema(field.remove_metadata() for field in schema)
        batches = read(source, query, pushdown=side.adapter.capabilities.pushdown)
        return pa.Table.from_batches([cast_batch(batch, plain) for batch in batches], plain)
