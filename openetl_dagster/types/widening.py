"""Finds the narrowest type that holds the values of several others."""

from collections.abc import Sequence

import pyarrow as pa

from openetl_dagster.types.columns import family

MAX_DECIMAL_DIGITS = 38
# A double holds every number of up to this many digits, and every integer up to this size.
FLOAT_DIGITS, MAX_FLOAT_INTEGER = 15, 2**53
_NUMBERS = {"integer", "decimal", "float"}
_UNITS = ["s", "ms", "us", "ns"]
_INTEGER_DIGITS = {8: 3, 16: 5, 32: 10, 64: 19}


def widen(
    types: Sequence[pa.DataType],
    *,
    fits_float: bool | None = None,
    whole_digits: int | None = None,
    mixed: pa.DataType | None = None,
) -> pa.DataType | None:
    """Widens the first type until it holds the others. None means numbers that only text holds exactly.

    A caller that knows the values can say more than their types do:

    - `fits_float`: whether a double holds the integers and decimals that come together with floats.
    - `whole_digits`: the most digits before the point. A decimal then gets the full precision.
    - `mixed`: the type for values of different families, unless all are numbers.
    """
    kinds = set(map(family, types))
    if not kinds <= _NUMBERS:
        if mixed is not None and len(kinds) > 1:
            return mixed
    elif "float" in kinds:
        if fits_float is not None:
            return pa.float64() if fits_float else None
    elif "decimal" in kinds and whole_digits is not None:
        scale = max(_digits(type_)[1] for type_ in types)
        return pa.decimal128(MAX_DECIMAL_DIGITS, scale) if whole_digits + scale <= MAX_DECIMAL_DIGITS else None
    widest = types[0]
    for type_ in types[1:]:
        if (widest := _widen_pair(widest, type_)) is None:
            break
    return widest


def _widen_pair(have: pa.DataType, new: pa.DataType) -> pa.DataType | None:
    kinds = {family(have), family(new)}
    if have == new or (family(have) == "json" and family(new) != "text") or family(have) == "text":
        return have
    is_same_sign = pa.types.is_signed_integer(have) == pa.types.is_signed_integer(new)
    if kinds == {"float"} or (kinds == {"integer"} and is_same_sign):
        return max(have, new, key=lambda type_: type_.bit_width)
    if kinds <= {"integer", "decimal"}:
        whole, scale = (max(pair) for pair in zip(_digits(have), _digits(new), strict=True))
        return pa.decimal128(whole + scale, scale) if whole + scale <= MAX_DECIMAL_DIGITS else None
    if kinds <= _NUMBERS:
        # New values are checked when they are cast. Stored values are not, so their type must be short enough.
        return pa.float64() if family(have) == "float" or sum(_digits(have)) <= FLOAT_DIGITS else None
    if "timestamptz" in kinds and kinds & {"date", "timestamp"}:
        # No time zone is guessed. The cast to this type fails, and names the column.
        return have
    if kinds <= {"date", "timestamp"} or kinds in ({"timestamptz"}, {"time"}):
        return max(have, new, key=lambda type_: _UNITS.index(type_.unit) if hasattr(type_, "unit") else -1)
    if kinds == {"list"}:
        return pa.list_(_widen_pair(have.value_type, new.value_type) or pa.string())
    if pa.types.is_struct(have) and pa.types.is_struct(new):
        members = {child.name: child.type for child in have}
        for child in new:
            members[child.name] = _widen_pair(members.get(child.name, child.type), child.type) or pa.string()
        return pa.struct(members.items())
    return pa.json_() if kinds <= {"list", "nested", "json"} else pa.string()


def _digits(type_: pa.DataType) -> tuple[int, int]:
    """The most digits before and after the point."""
    if family(type_) == "decimal":
        return type_.precision - type_.scale, type_.scale
    return _INTEGER_DIGITS[type_.bit_width] + pa.types.is_uint64(type_), 0
