"""Writes Arrow rows in the one form that both LOAD DATA and INSERT read, and refuses what MySQL would alter."""

import json
from datetime import date
from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc

from openetl_dagster.adapters.databases.mysql.types import MySqlType
from openetl_dagster.types.casting import cast_batch
from openetl_dagster.types.columns import INSTANTS, TICKS_A_DAY, as_integers, family, storage, type_name
from openetl_dagster.types.errors import BadValueError
from openetl_dagster.types.records import exact_number
from openetl_dagster.types.text import to_text

FILE_FORMAT = (
    r"CHARACTER SET utf8mb4 FIELDS TERMINATED BY ',' ENCLOSED BY '\'' ESCAPED BY '\\' LINES TERMINATED BY '\n'"
)
_EPOCH = date(1970, 1, 1)


def encode(batch: pa.RecordBatch, schema: pa.Schema, *, as_sql: bool) -> pa.Array:
    """One text for each row, like `'1','a',NULL`. Bytes are hex, which only in SQL is marked as such."""
    values = []
    for array, field in zip(cast_batch(batch, schema).columns, schema, strict=True):
        if reason := _silent_change(array, MySqlType.of(field)):
            raise BadValueError(field.name, f"has a value that MySQL's {type_name(field)} cannot hold: {reason}.")
        opening = "X'" if as_sql and family(field.type) == "binary" else "'"
        values.append(pc.binary_join_element_wise(opening, _text(array), "'", "").fill_null("NULL"))
    return pc.binary_join_element_wise(pc.binary_join_element_wise(*values, ","), "" if as_sql else "\n", "")


def _text(array: pa.Array) -> pa.Array:
    kind = family(array.type)
    if kind in ("text", "json"):
        return pc.replace_substring(pc.replace_substring(storage(array), "\\", "\\\\"), "'", "\\'")
    if kind == "binary":
        return pc.utf8_slice_codeunits(to_text(array), 2)
    if kind == "interval":
        return pa.array([value and _clock_time(value) for value in array.to_pylist()], pa.string())
    plain = {"boolean": pa.int8(), "float": pa.float64(), "timestamptz": pa.timestamp("us")}.get(kind)
    return to_text(array.cast(plain) if plain else array)


def _clock_time(interval: pa.MonthDayNano) -> str:
    total = interval.days * TICKS_A_DAY["ns"] + interval.nanoseconds
    seconds, fraction = divmod(abs(total), 10**9)
    return f"{'-' * (total < 0)}{seconds // 3600}:{seconds // 60 % 60:02}:{seconds % 60:02}.{fraction // 1000:06}"


def _silent_change(array: pa.Array, column: MySqlType) -> str | None:
    """Says how the server would change one of the values without an error. None if it would change none."""
    kind, base = family(array.type), column.base
    if array.null_count == len(array):
        return None
    if kind == "float":
        if not pc.all(pc.is_finite(array)).as_py():
            return "it is NaN or infinite. Cast the column to text to keep it"
        if len(column.sizes) == 2 and any(Decimal(v).as_tuple()[2] < -column.sizes[1] for v in _texts(array)):  # type: ignore[operator]
            return "it would be rounded"
    if kind in INSTANTS:
        ticks, (low, high) = TICKS_A_DAY["us"] if kind != "date" else 1, pc.min_max(as_integers(array)).values()
        if low.as_py() // ticks < (date.min - _EPOCH).days or high.as_py() // ticks > (date.max - _EPOCH).days:
            return "it is outside the years 1 to 9999. Cast the column to text to keep it"
    if kind == "interval" and any(value and value.months for value in array.to_pylist()):
        return "months have no fixed length"
    if base == "char" and kind == "text" and pc.any(pc.ends_with(array, " ")).as_py():
        return "its trailing space would be dropped"
    if base == "binary" and pc.any(pc.less(pc.binary_length(array), column.sizes[0])).as_py():
        return "it would be padded"
    if base == "year" and pc.any(pc.and_(pc.greater(array, 0), pc.less(array, 100))).as_py():
        return "it would be taken for another century"
    if column.labels:
        used = _texts(array) if base == "enum" else {one for text in _texts(array) if text for one in text.split(",")}
        return "it is not one of the labels" if set(used) - set(column.labels) else None
    if base == "json" and not column.collation:
        doubtful = storage(array).filter(pc.match_substring_regex(storage(array), r"[\d.]{16}|\d[eE]"))
        return "a number in it would be rounded" if any(map(_has_long_number, doubtful.to_pylist())) else None
    return None


def _texts(array: pa.Array) -> list[str]:
    return list(to_text(array.drop_null().unique()).to_pylist())


def _has_long_number(document: str) -> bool:
    numbers: list[str] = []
    try:
        json.loads(document, parse_float=numbers.append, parse_int=numbers.append)
    except (ValueError, RecursionError):
        # The server refuses it.
        return False
    short = (n for n in numbers if not (n.lstrip("-").isdigit() and len(n) <= 20 and -(2**63) <= int(n) < 2**64))
    return any(isinstance(exact_number(number), Decimal) for number in short)
