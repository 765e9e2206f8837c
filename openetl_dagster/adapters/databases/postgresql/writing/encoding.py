"""Arrow batches as COPY data, a column at a time."""

import io
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from openetl_dagster.adapters.databases.postgresql.types import TEXTS, PgType
from openetl_dagster.types.columns import INSTANTS, as_integers, family, infinity, storage, with_values
from openetl_dagster.types.errors import BadValueError
from openetl_dagster.types.text import to_text

BINARY_HEADER = b"PGCOPY\n\xff\r\n\0" + bytes(8)
BINARY_TRAILER = b"\xff\xff"
# From Arrow's 1970 to PostgreSQL's 2000, by the width of the stored number: days or microseconds.
EPOCH_SHIFT = {32: 10957, 64: 10957 * 86400 * 10**6}
# The sign of a negative numeric.
NEGATIVE = 0x4000
_NULL = b"\xff" * 4
_MAX_FAST_DIGITS = 18
_BEFORE_YEAR_ONE = re.compile(r"^(-\d+|0000)(-.*)")


def has_binary_form(field: pa.Field) -> bool:
    kind, wire = family(field.type), PgType.of(field).wire
    if kind == "text":
        return wire in (*TEXTS, "enum")
    if kind == "decimal":
        return wire == "numeric"
    return kind not in ("list", "interval")


def to_binary(batch: pa.RecordBatch) -> pa.Buffer:
    """Each row is its number of fields, then for each field a length and that many bytes."""
    pieces = [pa.scalar(batch.num_columns.to_bytes(2, "big"))]
    for field, array in zip(batch.schema, batch.columns, strict=True):
        pieces += _field(field, storage(array))
    return _data(pc.binary_join_element_wise(*pieces, b"", null_handling="replace", null_replacement=""))


def to_csv(batch: pa.RecordBatch) -> memoryview:
    """The server parses this text into any type. An unquoted empty field is NULL."""
    texts = [_array_literals(array) if family(array.type) == "list" else _text(array) for array in batch.columns]
    for name, text in zip(batch.schema.names, texts, strict=True):
        _refuse_nul(name, text)
    sink = io.BytesIO()
    pyarrow.csv.write_csv(pa.table(texts, batch.schema.names), sink, pyarrow.csv.WriteOptions(include_header=False))
    return sink.getbuffer()


def _field(field: pa.Field, array: pa.Array) -> list[pa.Array]:
    kind = family(field.type)
    if kind in ("text", "json", "binary", "uuid"):
        data = array.cast(pa.binary())
        if kind in ("text", "json"):
            _refuse_nul(field.name, data)
        if PgType.of(field).wire == "jsonb":
            data = pc.binary_join_element_wise(b"\x01", data, b"")
        lengths = pc.binary_length(data).fill_null(-1).to_numpy()
        return [_as_binary(lengths.astype(">i4")), data]
    payload = _numerics(array) if kind == "decimal" else _numbers(field, array)
    cells = np.empty(len(array), [("length", ">i4"), ("payload", payload.dtype.newbyteorder(">"), payload.shape[1:])])
    cells["length"], cells["payload"] = payload[0].nbytes, payload
    encoded = _as_binary(cells)
    return [pc.if_else(array.is_valid(), encoded, _NULL) if array.null_count else encoded]


def _numbers(field: pa.Field, array: pa.Array) -> np.ndarray:
    kind = family(field.type)
    plain = array.cast(pa.int8()) if kind == "boolean" else as_integers(array) if kind in (*INSTANTS, "time") else array
    values: np.ndarray = plain.fill_null(0).to_numpy()
    if kind not in INSTANTS:
        return values
    end, shift = infinity(array.type), EPOCH_SHIFT[array.type.bit_width]
    if ((values < shift - end) & (values != -end)).any():
        raise BadValueError(field.name, "has a time before any that PostgreSQL can hold.")
    return np.where(values == end, end, np.where(values == -end, -end - 1, values - shift)).astype(values.dtype)


def _numerics(array: pa.Array) -> np.ndarray:
    """Digit count, weight, sign and scale, then digits in base 10,000. The server strips the padding zeros."""
    precision, scale = array.type.precision, array.type.scale
    whole, fraction = -(-(precision - scale) // 4), -(-scale // 4)
    padding = fraction * 4 - scale
    out = np.zeros((len(array), 4 + whole + fraction), np.int16)
    out[:, :4] = whole + fraction, whole - 1, 0, scale
    unscaled = array.fill_null(0).view((pa.decimal128 if array.type.bit_width == 128 else pa.decimal256)(precision, 0))
    if precision + padding <= _MAX_FAST_DIGITS:
        signed = unscaled.cast(pa.int64()).to_numpy()
        out[:, 2] = np.where(signed < 0, NEGATIVE, 0)
        rest = np.abs(signed) * 10**padding
        for place in range(out.shape[1] - 1, 3, -1):
            rest, out[:, place] = np.divmod(rest, 10000)
        return out
    text = unscaled.cast(pa.string())
    out[:, 2] = np.where(pc.starts_with(text, "-").to_numpy(zero_copy_only=False), NEGATIVE, 0)
    digits = pc.ascii_lpad(pc.ascii_ltrim(text, "-"), whole * 4 + scale, "0")
    padded = _data(pc.binary_join_element_wise(digits, "0" * padding, ""))
    out[:, 4:] = (np.frombuffer(padded, np.uint8).reshape(len(array), -1, 4) - ord("0")) @ np.array([1000, 100, 10, 1])
    return out


def _text(array: pa.Array) -> pa.Array:
    text = to_text(array)
    is_time = family(array.type) in INSTANTS
    if not (is_time and pc.any(pc.match_substring_regex(text, _BEFORE_YEAR_ONE.pattern)).as_py()):
        return text
    # ISO's year 0 is PostgreSQL's 1 BC.
    spelled = [t and _BEFORE_YEAR_ONE.sub(lambda m: f"{1 - int(m[1]):04}{m[2]} BC", t) for t in text.to_pylist()]
    return pa.array(spelled, pa.string())


def _array_literals(lists: pa.Array) -> pa.Array:
    items = pc.replace_substring(pc.replace_substring(_text(lists.flatten()), "\\", "\\\\"), '"', '\\"')
    quoted = pc.binary_join_element_wise('"', items, '"', "").fill_null("NULL")
    return pc.binary_join_element_wise("{", pc.binary_join(with_values(lists, quoted), ","), "}", "")


def _refuse_nul(name: str, text: pa.Array) -> None:
    # The quick scan of the buffer also sees bytes behind nulls, so the exact test has the last word.
    if not np.frombuffer(_data(text), np.uint8).all() and pc.any(pc.match_substring(text, "\0")).as_py():
        raise BadValueError(name, "holds a NUL character, which PostgreSQL cannot store in text.")


def _as_binary(cells: np.ndarray) -> pa.Array:
    offsets = np.arange(len(cells) + 1, dtype=np.int32) * cells.itemsize
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(cells.view(np.uint8))]
    return pa.Array.from_buffers(pa.binary(), len(cells), buffers)


def _data(array: pa.Array) -> pa.Buffer:
    """The bytes of all values of a text or binary array, end to end."""
    _, offsets, data = array.buffers()
    start, end = np.frombuffer(offsets, np.int32)[[array.offset, array.offset + len(array)]]
    return pa.py_buffer(b"") if data is None else data[start:end]
