"""Holds batches on disk, so that their columns and types can come from all rows and not from a sample."""

import tempfile
from collections.abc import Sequence
from contextlib import closing

import pyarrow as pa
import pyarrow.compute as pc

from openetl_dagster.types.batches import Batches
from openetl_dagster.types.casting import cast_exact
from openetl_dagster.types.columns import family, select_fields
from openetl_dagster.types.text import to_json
from openetl_dagster.types.widening import FLOAT_DIGITS, MAX_FLOAT_INTEGER, widen


class Spool:
    """Batches may differ in columns and types. They are read back, any number of times, in the types that hold all."""

    def __init__(self, *, mixed_as_json: bool = False) -> None:
        self.rows = 0
        self._mixed_as_json = mixed_as_json
        # It has no name, so it is gone even after a kill.
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._places: dict[str, list[tuple[int, int, int]]] = {}
        self._fields: dict[str, list[pa.Field]] = {}
        self._too_long_for_float: set[str] = set()

    def close(self) -> None:
        self._file.close()

    def add(self, batch: pa.RecordBatch, label: str = "") -> None:
        """Batches with a label are read back apart from the others."""
        for field, array in zip(batch.schema, batch.columns, strict=True):
            seen = self._fields.setdefault(field.name, [])
            if not any(field.equals(other, check_metadata=True) for other in seen):
                seen.append(field)
            if not _fits_float(array):
                self._too_long_for_float.add(field.name)
        if not batch.num_rows:
            return
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, batch.schema, options=pa.ipc.IpcWriteOptions(compression="lz4")) as stream:
            stream.write_batch(batch)
        place = self._file.seek(0, 2), self._file.write(sink.getvalue()), batch.num_rows
        self._places.setdefault(label, []).append(place)
        self.rows += batch.num_rows

    @property
    def labels(self) -> list[str]:
        return sorted(self._places)

    @property
    def schema(self) -> pa.Schema:
        return pa.schema(self._unite(name, fields) for name, fields in self._fields.items())

    def batches(self, batch_size: int = 65536, label: str = "", fields: Sequence[str] | None = None) -> Batches:
        """Small batches are joined, and large ones cut."""
        schema = self.schema if fields is None else select_fields(self.schema, fields)
        pending, rows, size = [], 0, 0
        places = self._places.get(label, [])
        for index, (start, length, count) in enumerate(places):
            self._file.seek(start)
            batch = pa.ipc.open_stream(self._file.read(length)).read_next_batch()
            have = dict(zip(batch.schema.names, batch.columns, strict=True))
            arrays = [_convert(have.get(field.name, pa.nulls(count)), field) for field in schema]
            pending.append(pa.RecordBatch.from_arrays(arrays, schema=schema))
            rows, size = rows + count, size + pending[-1].nbytes
            if rows >= batch_size or size >= 2**23 or index == len(places) - 1:
                joined = pa.concat_batches(pending) if len(pending) > 1 else pending[0]
                yield from (joined.slice(offset, batch_size) for offset in range(0, rows, batch_size))
                pending, rows, size = [], 0, 0

    def _unite(self, name: str, fields: list[pa.Field]) -> pa.Field:
        typed = [field for field in fields if family(field.type) != "null"] or fields[:1]
        if len(typed) == 1:
            return typed[0].with_nullable(True)
        types = [field.type for field in typed]
        as_json = self._mixed_as_json or any(family(type_) in ("json", "list", "nested") for type_ in types)
        mixed = pa.json_() if as_json else pa.string()
        return pa.field(name, widen(types, fits_float=name not in self._too_long_for_float, mixed=mixed) or pa.string())


def unite(batches: Sequence[pa.RecordBatch]) -> pa.RecordBatch:
    """One batch, in the columns and types that hold all."""
    batches = [batch for batch in batches if batch.num_rows] or batches[:1]
    if all(batch.schema.equals(batches[0].schema, check_metadata=True) for batch in batches):
        return pa.concat_batches(batches) if len(batches) > 1 else batches[0]
    with closing(Spool()) as spool:
        for batch in batches:
            spool.add(batch)
        return pa.concat_batches(list(spool.batches(spool.rows)))


def _fits_float(array: pa.Array) -> bool:
    if pa.types.is_decimal(array.type):
        return bool(array.type.precision <= FLOAT_DIGITS)
    if not pa.types.is_integer(array.type):
        return True
    return all(abs(end or 0) <= MAX_FLOAT_INTEGER for end in pc.min_max(array).as_py().values())


def _convert(array: pa.Array, field: pa.Field) -> pa.Array:
    # Here text is a JSON string, and not a document.
    quoted = family(field.type) == "json" and family(array.type) == "text"
    return cast_exact(to_json(array) if quoted else array, field)
