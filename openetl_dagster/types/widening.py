"""Finds the narrowest type that holds the values of two others."""

import pyarrow as pa

from openetl_dagster.types.columns import family

_UNITS = ["s", "ms", "us", "ns"]
_INTEGER_DIGITS = {8: 3, 16: 5, 32: 10, 64: 19}


def common_type(have: pa.DataType, new: pa.DataType) -> pa.DataType | None:
    """None stands for a number of any size."""
    kinds = {family(have), family(new)}
    if have == new or (family(have) == "json" and family(new) != "text") or family(have) == "text":
        return have
    if kinds <= {"integer", "decimal"}:
        if kinds == {"integer"} and pa.types.is_signed_integer(have) == pa.types.is_signed_integer(new):
            return max(have, new, key=lambda type_: type_.bit_width)
        whole, scale = (max(pair) for pair in zip(_digits(have), _digits(new), strict=True))
        return pa.decimal128(whole + scale, scale) if whole + scale <= 38 else None
    if kinds == {"float"}:
        return max(have, new, key=lambda type_: type_.bit_width)
    if kinds <= {"integer", "decimal", "float"}:
        exact = new if family(have) == "float" else have
        # A double names every number of up to 15 digits. A longer one is checked as it arrives.
        return pa.float64() if sum(_digits(exact)) <= 15 or exact is new else None
    if "timestamptz" in kinds and kinds & {"date", "timestamp"}:
        # No zone is guessed, so the values are refused by name.
        return have
    if kinds <= {"date", "timestamp"} or kinds in ({"timestamptz"}, {"time"}):
        return max(have, new, key=lambda type_: _UNITS.index(type_.unit) if hasattr(type_, "unit") else -1)
    if kinds == {"list"}:
        return pa.list_(common_type(have.value_type, new.value_type) or pa.string())
    if pa.types.is_struct(have) and pa.types.is_struct(new):
        members = {child.name: child.type for child in have}
        for child in new:
            members[child.name] = common_type(members.get(child.name, child.type), child.type) or pa.string()
        return pa.struct(members.items())
    return pa.json_() if kinds <= {"list", "nested", "json"} else pa.string()


def _digits(type_: pa.DataType) -> tuple[int, int]:
    """Before and after the point."""
    if family(type_) == "decimal":
        return type_.precision - type_.scale, type_.scale
    return _INTEGER_DIGITS[type_.bit_width] + pa.types.is_uint64(type_), 0
