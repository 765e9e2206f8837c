"""Converts column types and values between a flow's type names, Polars and Arrow."""

from collections.abc import Iterable, Mapping
from functools import cache

import polars as pl
import pyarrow as pa

from openetl_dagster.config.columns import COLUMN_TYPES, plain_type
from openetl_dagster.types.columns import named_type
from openetl_dagster.types.frames import from_frame
from openetl_dagster.types.widening import widen

MAX_DIGITS = 38


def arrow_schema(types: Mapping[str, str]) -> pa.Schema:
    return pa.schema((name, named_type(plain_type(type_))) for name, type_ in types.items())


@cache
def polars_type(type_: str) -> pl.DataType:
    return pl.Series(pa.array([], named_type(plain_type(type_)))).dtype


def type_label(dtype: pl.DataType) -> str:
    """The type's name as a flow's schema would declare it."""
    if isinstance(dtype, pl.Decimal):
        return f"decimal({dtype.precision or MAX_DIGITS},{dtype.scale})"
    if dtype.is_numeric():
        return "integer" if dtype.is_integer() else "float"
    if isinstance(dtype, pl.Datetime):
        return "timestamptz" if dtype.time_zone else "timestamp"
    return next((name for name in COLUMN_TYPES if polars_type(name) == dtype), str(dtype.base_type()).lower())


def to_arrow(series: pl.Series) -> pa.Array:
    return from_frame(series.to_frame()).column(0)


def column(name: str) -> pl.Expr:
    """`pl.col` would take a name such as `*` or `^a$` for a pattern."""
    if name == "*" or (name.startswith("^") and name.endswith("$")):
        return pl.col(f"^{pl.escape_regex(name)}$")
    return pl.col(name)


def common_type(dtypes: Iterable[pl.DataType]) -> pl.DataType:
    """The type of a column that takes values of all these types. Unless all are numbers, different types give text."""
    given = list(dict.fromkeys(dtype for dtype in dtypes if dtype != pl.Null))
    if len(given) <= 1:
        return given[0] if given else pl.Null()
    if not all(dtype.is_numeric() for dtype in given):
        return pl.String()
    # The values are assumed to fit, since the cast to this type checks each row.
    widest = widen([named_type(type_label(dtype)) for dtype in given], fits_float=True, whole_digits=0)
    return pl.Series(pa.array([], widest)).dtype
