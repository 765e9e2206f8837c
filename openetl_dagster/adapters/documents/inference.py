"""Schema inference: statistics about the fields of all documents, and the column types that follow from them."""

from collections.abc import Mapping

import pyarrow as pa
from pydantic import BaseModel

from openetl_dagster.types.columns import Native, column
from openetl_dagster.types.errors import invalid_config
from openetl_dagster.types.widening import FLOAT_DIGITS, MAX_DECIMAL_DIGITS, widen

ID = "_id"
INTEGERS = frozenset({"int", "long"})
NUMBERS = INTEGERS | {"double", "decimal"}
MAX_FIELDS = 10_000
_PLAIN = {"bool": pa.bool_(), "string": pa.string(), "objectId": pa.string(), "uuid": pa.uuid(), "binData": pa.binary()}


class FieldStats(BaseModel):
    """What is known about the values of one field. It is stored in the state, so its fields keep their names."""

    # The types of the values, by their BSON names. Null is left out.
    kinds: frozenset[str] = frozenset()
    # For exact numbers, the most digits before and after the point. For times, `scale` counts digits of the second.
    whole: int = 0
    scale: int = 0
    # Whether some document has no value here.
    gaps: bool = False

    def __or__(self, other: "FieldStats") -> "FieldStats":
        return FieldStats(
            kinds=self.kinds | other.kinds,
            whole=max(self.whole, other.whole),
            scale=max(self.scale, other.scale),
            gaps=self.gaps or other.gaps,
        )


TableStats = dict[str, FieldStats]


def combined(old: Mapping[str, FieldStats], new: Mapping[str, FieldStats]) -> TableStats:
    absent = FieldStats(gaps=bool(old and new))
    return {name: old.get(name, absent) | new.get(name, absent) for name in {**old, **new}}


def check_width(stats: TableStats) -> None:
    if len(stats) > MAX_FIELDS:
        message = f"The documents have over {MAX_FIELDS:,} different top-level fields, too many for a table."
        raise invalid_config(message)


def number_text_field(name: str, dialect: str) -> pa.Field:
    return column(name, pa.string(), Native(dialect, "number", "number"))


def field_of(name: str, stats: FieldStats, dialect: str) -> pa.Field:
    """The narrowest column that changes no value."""
    kinds = stats.kinds

    def typed(type_: pa.DataType, native: str) -> pa.Field:
        return column(name, type_, Native(dialect, native))

    if not kinds:
        return pa.field(name, pa.null())
    if kinds <= INTEGERS:
        return typed(pa.int64(), max(kinds))
    if kinds <= NUMBERS:
        types = {"double": pa.float64(), "decimal": pa.decimal128(MAX_DECIMAL_DIGITS, stats.scale)}
        fits_float = "decimal" not in kinds and stats.whole <= FLOAT_DIGITS
        type_ = widen([types.get(kind, pa.int64()) for kind in kinds], fits_float=fits_float, whole_digits=stats.whole)
        if type_ is None:
            return number_text_field(name, dialect)
        return typed(type_, "double" if "double" in kinds else f"decimal(38,{stats.scale})")
    if kinds == {"date"}:
        unit = "ms" if stats.scale <= 3 else "us" if stats.scale <= 6 else "ns"
        return typed(pa.timestamp(unit, "UTC"), f"date({unit})")
    if len(kinds) == 1 and min(kinds) in _PLAIN:
        return typed(_PLAIN[min(kinds)], min(kinds))
    # Few targets take JSON as a key.
    return typed(pa.string(), "mixed id") if name == ID else typed(pa.json_(), "json")
