"""Converts between Arrow tables and pandas or Polars frames without changing any value."""

from typing import TYPE_CHECKING, Any

import pyarrow as pa

from openetl_dagster.types.casting import cast_batch
from openetl_dagster.types.columns import family, has_special_times
from openetl_dagster.types.errors import BadValueError
from openetl_dagster.types.records import to_column

if TYPE_CHECKING:
    import pandas as pd
    import polars as pl


def to_pandas(table: pa.Table) -> "pd.DataFrame":
    import pandas as pd

    # pandas would turn integers with a null among them into floats.
    names = ["Int8", "Int16", "Int32", "Int64", "UInt8", "UInt16", "UInt32", "UInt64", "boolean"]
    nullable = {pa.type_for_alias(name.lower()): pd.api.types.pandas_dtype(name) for name in names}

    def dtype(type_: pa.DataType) -> object:
        return pd.ArrowDtype(type_) if family(type_) in ("list", "nested") else nullable.get(type_)

    frame: pd.DataFrame = _plain(table).to_pandas(types_mapper=dtype)
    return frame


def to_polars(table: pa.Table) -> "pl.DataFrame":
    import polars as pl

    return pl.DataFrame(_plain(table))


def _plain(table: pa.Table) -> pa.Table:
    """Casts the columns that a frame has no type for to text."""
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


def is_frame(value: object) -> bool:
    return type(value).__module__.partition(".")[0] in ("pandas", "polars", "pyarrow") and hasattr(value, "columns")


def from_frame(frame: Any) -> pa.RecordBatch:
    """Takes a pandas or Polars frame, or an Arrow table or batch. Large, view and dictionary types become plain."""
    library = type(frame).__module__.partition(".")[0]
    if library == "pandas":
        # A named index, as after a groupby, is data.
        frame = frame.reset_index(drop=not any(frame.index.names) or bool(set(frame.index.names) & set(frame.columns)))
        arrays = [_from_series(str(name), series) for name, series in frame.items()]
        table = pa.table(arrays, list(map(str, frame.columns)))
    else:
        table = pa.table(frame.lazy().collect().to_arrow() if library == "polars" else frame)
    schema = pa.schema(field.with_type(_small_type(field.type)) for field in table.schema)
    arrays = [column.combine_chunks().cast(field.type) for column, field in zip(table.columns, schema, strict=True)]
    return pa.RecordBatch.from_arrays(arrays, schema=schema)


def _from_series(name: str, series: "pd.Series[Any]") -> pa.Array:
    if series.dtype == object:
        return to_column(name, [None if gone else value for value, gone in zip(series, series.isna(), strict=True)])
    return pa.array(series, from_pandas=True)


def _small_type(type_: pa.DataType) -> pa.DataType:
    if pa.types.is_dictionary(type_):
        return _small_type(type_.value_type)
    if family(type_) == "list":
        return pa.list_(_small_type(type_.value_type))
    if pa.types.is_struct(type_):
        return pa.struct((child.name, _small_type(child.type)) for child in type_)
    return {"text": pa.string(), "binary": pa.binary()}.get(family(type_), type_)
