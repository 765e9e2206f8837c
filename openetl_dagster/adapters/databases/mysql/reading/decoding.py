"""Turns the rows of MySQL's text protocol into Arrow, a column at a time."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from openetl_dagster.types.casting import cast_exact
from openetl_dagster.types.columns import INSTANTS, family
from openetl_dagster.types.errors import BadValueError

_NULL = 0xFB
# A length of 251 or more is written as one of these prefix bytes, followed by that many bytes.
_LENGTH_BYTES = {0xFC: 2, 0xFD: 3, 0xFE: 8}


def decode(rows: list[bytes], schema: pa.Schema, nulled: Counter[str]) -> pa.RecordBatch:
    """`nulled` counts, by column, the zero or impossible dates that are read as NULL."""
    arrays = []
    for field, raw in zip(schema, _columns(rows), strict=False):
        try:
            arrays.append(_convert(raw, field))
        except pa.ArrowException:
            raise BadValueError(field.name, f"has a value that is no valid {family(field.type)}.") from None
        nulled[field.name] += arrays[-1].null_count - raw.null_count
    return pa.RecordBatch.from_arrays(arrays, schema=schema)


def _columns(rows: list[bytes]) -> Iterator[pa.Array]:
    """A row is its values one after another, each behind its length."""
    packed = pa.array(rows, pa.large_binary())
    _, offsets, content = packed.buffers()
    data, places = np.frombuffer(content, np.uint8), np.frombuffer(offsets, np.int64)[: len(rows)]
    values = np.arange(0, 2 * len(rows), 2)
    while True:
        marks, starts = data[places], places + 1
        lengths = np.where(marks < _NULL, marks, 0).astype(np.int64)
        for mark, width in _LENGTH_BYTES.items():
            if (long := np.flatnonzero(marks == mark)).size:
                lengths[long] = sum(data[starts[long] + n].astype(np.int64) << 8 * n for n in range(width))
                starts[long] += width
        places = starts + lengths
        # Every second item of this array is a value, and the others are what lies between.
        bounds = pa.py_buffer(np.column_stack([starts, places]).ravel())
        pieces = pa.Array.from_buffers(pa.large_binary(), 2 * len(rows) - 1, [None, bounds, content])
        yield pieces.take(pa.array(values, mask=marks == _NULL)).cast(pa.binary())


def _convert(raw: pa.Array, field: pa.Field) -> pa.Array:
    kind = family(field.type)
    if kind in ("binary", "uuid"):
        return cast_exact(raw, field)
    text = raw.cast(pa.string())
    if kind in INSTANTS:
        return _instants(text, field.type)
    if kind == "float":
        return text.cast(pa.float64()).cast(field.type)
    if kind == "time":
        microseconds = [value and _nanoseconds(value) // 1000 for value in text.to_pylist()]
        return pa.array(microseconds, pa.int64()).view(field.type)
    if kind == "interval":
        return pa.array([value and (0, 0, _nanoseconds(value)) for value in text.to_pylist()], field.type)
    return text.cast(field.type) if kind in ("integer", "boolean", "text") else cast_exact(text, field)


def _instants(text: pa.Array, type_: pa.DataType) -> pa.Array:
    zero = pc.or_(pc.starts_with(text, "0000"), pc.match_substring(text, "-00"))
    text = pc.if_else(zero, None, text) if pc.any(zero).as_py() else text
    naive = type_ if family(type_) == "date" else pa.timestamp("us")
    try:
        return text.cast(naive).view(type_)
    except pa.ArrowInvalid:
        # A server may allow February 31.
        day = pc.utf8_slice_codeunits(text, 0, 10)
        real = pc.equal(pc.strptime(day, "%Y-%m-%d", "s", error_is_null=True).cast(pa.date32()).cast(pa.string()), day)
        return pc.if_else(real, text, None).cast(naive).view(type_)


def _nanoseconds(text: str) -> int:
    whole, _, fraction = text.lstrip("-").partition(".")
    hours, minutes, seconds = map(int, whole.split(":"))
    size = (hours * 3600 + minutes * 60 + seconds) * 10**9 + int(fraction.ljust(9, "0"))
    return -size if text.startswith("-") else size
