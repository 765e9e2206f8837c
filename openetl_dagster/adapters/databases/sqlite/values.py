"""Converts SQLite's values to and from Arrow, and defines the SQL functions that our statements call."""

import hashlib
import math
import re
import sqlite3
import zlib
from collections.abc import Sequence
from datetime import UTC, datetime, time
from decimal import Decimal, InvalidOperation
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from openetl_dagster.adapters.databases.sqlite.inference import EXACT_DIGITS
from openetl_dagster.adapters.databases.sqlite.types import column_affinity
from openetl_dagster.types import records
from openetl_dagster.types.casting import cast_batch, cast_exact
from openetl_dagster.types.columns import INSTANTS, family, is_number_text, type_name
from openetl_dagster.types.errors import BadValueError
from openetl_dagster.types.text import to_text

_CLOCK = r"\d\d:\d\d(?::\d\d(?:\.(?P<fraction>\d{1,9}))?)?"
_INSTANT = re.compile(rf"\d{{4}}-\d\d-\d\d(?P<clock>[T ]{_CLOCK}(?P<zone>Z|[+-]\d\d(?::?\d\d)?)?)?", re.ASCII)
_TIME = re.compile(_CLOCK, re.ASCII)
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?", re.ASCII)
_NUMBER_TO_SQLITE = r"^\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*$"
_ENDS_OF_TIME = ("infinity", "-infinity")
_END_OF_DAY = "24:00:00"


def register(connection: sqlite3.Connection) -> None:
    for function in (meaning, text, lower, instant, clock, digest, zlib.crc32):
        connection.create_function(f"openetl_{function.__name__}", -1, function, deterministic=True)
    # SQLite's own reading of a decimal can be off in the last bit.
    connection.create_function("openetl_float", 1, float, deterministic=True)
    connection.create_collation("openetl_number", lambda a, b: _order(_number(a), _number(b)))
    connection.create_collation("openetl_code_point", _order)


def meaning(value: Any, kind: str, whole: int = 0, scale: int = 0) -> str:
    """The type that a value has in a column declared as `kind`, or "" if it does not fit.

    A time that is finer than a microsecond gets the suffix " fine".
    """
    try:
        if kind in ("decimal", "number"):
            if not _NUMBER.fullmatch(written := text(value) or ""):
                return ""
            before, _, after = written.lstrip("-").partition(".")
            return kind * (kind == "number" or (len(before.lstrip("0")) <= whole and len(after.rstrip("0")) <= scale))
        if kind == "json":
            # A column declared JSON stores the document `1` as a number.
            records.loads((text(value) or "").encode())
            return kind
        if kind == "uuid":
            return kind * bool(_UUID.fullmatch(value))
        if kind == "time":
            found = _TIME.fullmatch(value)
            return "" if not (found and clock(value)) else kind + " fine" * (len(found["fraction"] or "") > 6)
        if value in _ENDS_OF_TIME:
            return "infinite"
        if not (found := _INSTANT.fullmatch(value)):
            return ""
        moment, is_fine = datetime.fromisoformat(value), len(found["fraction"] or "") > 6
        if is_fine and not 1678 <= moment.year <= 2261:
            return ""
        return ("timestamptz" if found["zone"] else "timestamp" if found["clock"] else "date") + " fine" * is_fine
    except (TypeError, ValueError, RecursionError):
        return ""


def text(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value
    return "\\x" + value.hex() if isinstance(value, bytes) else format(Decimal(repr(value)), "f")


def lower(value: Any) -> str | None:
    return (written := text(value)) and written.lower()


def instant(value: Any) -> Any:
    """Normalizes a timestamp's text so that it sorts by time. A value with a zone is converted to UTC."""
    if not isinstance(value, str) or not (found := _INSTANT.fullmatch(value)):
        return value
    try:
        moment = datetime.fromisoformat(value)
        moment = moment.astimezone(UTC).replace(tzinfo=None) if moment.tzinfo else moment
    except (ValueError, OverflowError):
        return value
    return f"{moment.isoformat(' ', 'seconds')}.{found['fraction'] or '':0<9}"


def clock(value: Any) -> Any:
    if not isinstance(value, str) or not (found := _TIME.fullmatch(value)):
        return value
    whole = value if value == _END_OF_DAY else time.fromisoformat(value).isoformat("seconds")
    return f"{whole}.{found['fraction'] or '':0<9}"


def digest(*values: Any) -> bytes:
    return hashlib.sha256(repr(values).encode()).digest()


def to_arrow(values: Sequence[Any], field: pa.Field) -> pa.Array:
    kind = family(field.type)
    try:
        if kind in ("integer", "float", "binary", "null"):
            return pa.array(values, field.type)
        if kind == "boolean":
            return cast_exact(pa.array(values, pa.int64()), field)
        if kind == "time" and _END_OF_DAY in values:
            others = to_arrow([None if value == _END_OF_DAY else value for value in values], field)
            end = pa.array([86400], pa.duration("s")).cast(pa.duration(field.type.unit)).view(field.type)[0]
            return pc.if_else(pa.array([value == _END_OF_DAY for value in values]), end, others)
        classes = set(map(type, values)) - {type(None)}
        if kind == "decimal" and field.type.precision <= EXACT_DIGITS and classes <= {int, float}:
            return cast_exact(pa.array(values, pa.float64()), field)
        is_text = classes <= {str}
        return cast_exact(pa.array(values if is_text else list(map(text, values)), pa.string()), field)
    except pa.ArrowException:
        raise BadValueError(field.name, f"has a value that is no {type_name(field)}.") from None


def parameters(batch: pa.RecordBatch, schema: pa.Schema) -> list[Any]:
    """The values row by row, in a form that SQLite will store unchanged. Raises if a column's affinity would not."""
    # SQLite stores NaN as NULL, and the driver binds it eight times as fast as None.
    flat, width = [math.nan] * (batch.num_rows * batch.num_columns), batch.num_columns
    for index, (array, field) in enumerate(zip(cast_batch(batch, schema).columns, schema, strict=True)):
        if not array.null_count:
            flat[index::width] = _from_arrow(array, field)
        elif array.null_count < len(array):
            places = np.flatnonzero(array.is_valid().to_numpy(zero_copy_only=False)) * width + index
            for place, value in zip(places.tolist(), _from_arrow(array.drop_null(), field), strict=True):
                flat[place] = value
    return flat


def _from_arrow(array: pa.Array, field: pa.Field) -> list[Any]:
    kind, converts = family(field.type), column_affinity(field) in ("INTEGER", "REAL", "NUMERIC")
    if kind == "float" and pc.any(pc.is_nan(array)).as_py():
        raise BadValueError(field.name, "holds NaN, which SQLite would turn into NULL. Cast the column to text.")
    if kind in ("boolean", "integer", "float", "binary"):
        return list((array.cast(pa.int8()) if kind == "boolean" else array).to_pylist())
    texts = to_text(array)
    if kind in (*INSTANTS, "time"):
        # One spelling for each time, whatever its unit, or equal keys would not match.
        if kind != "date":
            texts = pc.replace_substring_regex(texts, r"(?:\.0+|(\.\d{6})000)(\+00:00)?$", r"\1\2")
    elif converts and (kind == "decimal" or is_number_text(field)):
        return [value and _as_number(value, field) for value in texts.to_pylist()]
    elif converts and pc.any(pc.match_substring_regex(texts, _NUMBER_TO_SQLITE)).as_py():
        reason = f"has a text that {type_name(field)} would turn into a number. Declare it TEXT."
        raise BadValueError(field.name, reason)
    return list(texts.to_pylist())


def _as_number(written: str, field: pa.Field) -> int | float:
    number = _number(written)
    if number == number.to_integral_value() and -(2**63) <= number < 2**63:
        return int(number)
    # SQLite may store a large REAL as an integer, which then shows its rounding.
    if Decimal(repr(float(number))) != number or abs(number) > 2**53:
        raise BadValueError(field.name, f"has a number that {type_name(field)} would round. Declare it TEXT.")
    return float(number)


def _number(written: str) -> Decimal:
    try:
        number = Decimal(written)
    except InvalidOperation:
        number = Decimal("NaN")
    return Decimal("Infinity") if number.is_nan() else number


def _order(left: Any, right: Any) -> int:
    return int(left > right) - int(left < right)
