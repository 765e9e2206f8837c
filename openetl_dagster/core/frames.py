"""Arrow tables as pandas and Polars frames, with every value kept."""

from typing import TYPE_CHECKING

import pyarrow as pa

from openetl_dagster.core.casting import cast_batch
from openetl_dagster.core.errors import BadValueError
from openetl_dagster.core.types import family, has_special_times

if TYPE_CHECKING:
    import pandas as pd
    import polars as pl


def to_pandas(table: pa.Table) -> "pd.DataFrame":
    import pandas as pd

    # pandas would turn integers with a null among them into floats.
    nullable = {
        **{pa.type_for_alias(f"int{bits}"): pd.api.types.pandas_dtype(f"Int{bits}") for bits in (8, 16, 32, 64)},
        **{pa.type_for_alias(f"uint{bits}"): pd.api.types.pandas_dtype(f"UInt{bits}") for bits in (8, 16, 32, 64)},
        pa.bool_(): pd.BooleanDtype(),
    }

    def dtype(type_: pa.DataType) -> object:
        return pd.ArrowDtype(type_) if family(type_) in ("list", "nested") else nullable.get(type_)

    frame: pd.DataFrame = _plain(table).to_pandas(types_mapper=dtype)
    return frame


def to_polars(table: pa.Table) -> "pl.DataFrame":
    import polars as pl

    return pl.DataFrame(_plain(table))


def _plain(table: pa.Table) -> pa.Table:
    """What a frame has no type for becomes text."""
    for name, values in zip(table.column_names, table.columns, strict=True):
        if any(map(has_special_times, values.chunks)):
            raise BadValueError(name, "holds infinity or 24:00:00, which a frame would change. Use Arrow instead.")
    schema = pa.schema((field.name, _plain_type(field.type)) for field in table.schema)
    return pa.Table.from_batches([cast_batch(batch, schema) for batch in table.to_batches()], schema)


def _plain_type(type_: pa.DataType) -> pa.DataType:
    if family(type_) == "list":
        return pa.list_(_plain_type(type_.value_type))
    if pa.types.is_struct(type_):
        return pa.struct((child.name, _plain_type(child.type)) for child in type_)
    as_text = family(type_) in ("uuid", "json") or pa.types.is_interval(type_) or pa.types.is_decimal256(type_)
    return pa.string() if as_text else type_
