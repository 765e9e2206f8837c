"""Loads a synced table as the type of frame that a downstream asset declares."""

from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa

from openetl_dagster.core.adapter import Connection
from openetl_dagster.core.partitions import Partitioning, Window
from openetl_dagster.core.plan import Plan
from openetl_dagster.core.query import Query
from openetl_dagster.engine.connections import opened_target
from openetl_dagster.engine.extract.read_back import read_table
from openetl_dagster.runtime.observer import Observer
from openetl_dagster.types.casting import cast_batch
from openetl_dagster.types.columns import require_column
from openetl_dagster.types.errors import invalid_config
from openetl_dagster.types.frames import to_pandas, to_polars

_CONVERTERS: dict[str, Callable[[pa.Table], Any]] = {
    "pandas.DataFrame": to_pandas,
    "polars.DataFrame": to_polars,
    "polars.LazyFrame": lambda table: to_polars(table).lazy(),
    "pyarrow.Table": lambda table: table,
}


def load_frame(
    plan: Plan, connection: Connection[Any], wanted: Any, columns: Sequence[str], window: Window | None
) -> Any:
    kind = "pandas.DataFrame" if wanted is Any else f"{wanted.__module__.partition('.')[0]}.{wanted.__name__}"
    if kind not in _CONVERTERS:
        known = ", ".join(_CONVERTERS)
        raise invalid_config(f"A table cannot be loaded as {kind}. Annotate the input as one of {known}.")

    def select(stored: pa.Schema) -> Query:
        fields = tuple(require_column(stored.names, name, "columns") for name in columns) or tuple(stored.names)
        partitioning = Partitioning.of(plan.pipeline)
        where = partitioning.on(stored).filter(window, stored) if partitioning and window else None
        return Query(plan.target.table, fields, where)

    with opened_target(plan, connection, Observer()) as target:
        table = read_table(target, plan.target.table, select)
    plain = pa.schema(field.remove_metadata() for field in table.schema)
    return _CONVERTERS[kind](pa.Table.from_batches([cast_batch(batch, plain) for batch in table.to_batches()], plain))
