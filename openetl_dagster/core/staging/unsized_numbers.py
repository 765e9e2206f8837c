"""Stores a number of no declared size as a decimal, for as long as all of its values fit one exactly."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from openetl_dagster.core.load import Append, Load, RowKey
from openetl_dagster.types.columns import family, find_column, is_number_text, storage
from openetl_dagster.types.widening import widen

_MOST_DIGITS = 38
# A new column has room for this many digits before the point, so that it need not widen as its values grow.
_WHOLE_DIGITS = 18
_PLAIN = r"^-?0*(?P<whole>\d+)(?:\.(?P<fraction>\d+))?$"


class UnsizedNumbers:
    """A load's columns whose type depends on their values, such as PostgreSQL's `numeric` with no precision.

    They are staged as text, and get their type when all rows are there. A column that is text in the table stays so.
    """

    def __init__(self, load: Load, existing: pa.Schema | None, candidates: Iterable[pa.Field]) -> None:
        self._load = load
        # By its place in the load, the type that each has in the table, if it is there yet.
        self._held: dict[int, pa.DataType | None] = {}
        for field in filter(is_number_text, candidates if load.rules.owned else ()):
            name = existing and find_column(existing.names, field.name)
            held = existing.field(name).type if existing and name else None
            if held is None or family(held) in ("decimal", "integer"):
                self._held[load.schema.names.index(field.name)] = held

    def __bool__(self) -> bool:
        return bool(self._held)

    def names(self, staged: pa.Schema) -> list[str]:
        return [staged[place].name for place in self._held]

    def assumed(self) -> Load:
        """The load as it would be if its values widened nothing."""
        return self._with_types({place: _fitting(held, 1, 0) for place, held in self._held.items()})

    def staged(self, planned: Sequence[pa.Field], text: pa.Field | None = None) -> pa.Schema:
        """The columns that were planned for `assumed`, with these as text again. `text` is the target's own."""
        return pa.schema(
            (text or self._load.schema[place]).with_name(field.name) if place in self._held else field
            for place, field in enumerate(planned)
        )

    def measured(self, staged: pa.Schema, batches: Iterable[pa.RecordBatch]) -> Load:
        """The load with the types that hold the values of these batches, which have some columns of `staged`."""
        sizes = {staged[place].name: (1, 0) for place in self._held}
        for batch in batches:
            for name in sizes.keys() & batch.schema.names:
                whole, scale = _digits(batch[name])
                sizes[name] = max(sizes[name][0], whole), max(sizes[name][1], scale)
        return self._with_types({n: _fitting(held, *sizes[staged[n].name]) for n, held in self._held.items()})

    def _with_types(self, types: dict[int, pa.DataType | None]) -> Load:
        schema = self._load.schema
        for place, type_ in types.items():
            schema = schema if type_ is None else schema.set(place, pa.field(schema[place].name, type_))
        return replace(self._load, schema=schema)


def without_key_check(load: Load) -> Load:
    """For planning a measured load. Numbers in text are compared by value, so a key of them may widen to text."""
    return replace(load, skip_existing_by=()) if isinstance(load, Append) else replace(load, key=RowKey())


def _digits(texts: pa.Array) -> tuple[int, int]:
    """The most before and after the point. NaN, infinity and an exponent count as too many."""
    parts = pc.extract_regex(storage(texts), _PLAIN)
    if parts.null_count > texts.null_count:
        return _MOST_DIGITS + 1, 0
    whole, scale = (pc.max(pc.binary_length(part)).as_py() or 0 for part in parts.flatten())
    return whole, scale


def _fitting(held: pa.DataType | None, whole: int, scale: int) -> pa.DataType | None:
    """None stands for text."""
    if whole + scale > _MOST_DIGITS:
        return None
    if held is None:
        return pa.decimal128(min(max(whole, _WHOLE_DIGITS) + scale, _MOST_DIGITS), scale)
    return widen([held, pa.decimal128(whole + scale, scale)])
