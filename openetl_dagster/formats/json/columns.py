"""Turns the members of JSON objects into the columns that `to_batch` would make of them."""

import re
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from openetl_dagster.formats.columns import declared_types
from openetl_dagster.formats.inference.numbers import fits_float
from openetl_dagster.formats.inference.spelling import all_match
from openetl_dagster.formats.json.objects import BACKSLASH, QUOTE, Objects, Places, require
from openetl_dagster.formats.json.scanner import DECODER
from openetl_dagster.formats.options import FormatOptions
from openetl_dagster.types.columns import family
from openetl_dagster.types.records import dumps, json_texts, may_round, to_column
from openetl_dagster.types.widening import FLOAT_DIGITS

# What a value is. A column's kind has the bits of all its values.
_NULL, _TEXT, _ESCAPED, _BOOLEAN, _INTEGER, _LONG_INTEGER, _FLOAT, _NESTED, _OTHER = 0, 1, 2, 4, 8, 16, 32, 64, 128
_STRINGS, _NUMBERS = _TEXT | _ESCAPED, _INTEGER | _LONG_INTEGER | _FLOAT
_FIRST_BYTES = {b'"': _TEXT, b"tf": _BOOLEAN, b"n": _NULL, b"-0123456789": _INTEGER, b"[{": _NESTED}
_KINDS = np.array([next((k for s, k in _FIRST_BYTES.items() if byte in s), _OTHER) for byte in range(256)], np.uint8)
_WHOLE = r"-?(?:0|[1-9]\d*)"
_WITH_FRACTION = rf"^{_WHOLE}(?:\.\d+|(?:\.\d+)?[eE][-+]?\d\d?)$"
_INTEGERS = r"0|-?[1-9]\d*"
_NUMERIC = ("integer", "decimal", "float")
_MOST_CELLS = 1 << 22


def as_declared(value: Any, type_: pa.DataType, config: FormatOptions) -> tuple[str | None, bool]:
    """A declared column is read from text, as in CSV. Also tells whether that text has a JSON number's point."""
    if type(value) in (float, Decimal) and family(type_) in _NUMERIC:
        return str(value).replace(".", config.decimal or "."), not config.decimal
    return dumps(value) if value is not None and (type(value) is not str or type_ == pa.json_()) else value, False


class Columns:
    """Raises ValueError, or any error of Python's decoder, unless all of the objects are good rows."""

    def __init__(self, objects: Objects, config: FormatOptions) -> None:
        self._objects, self._config = objects, config
        rows, keys, self._starts, self._ends = objects.members()
        self.names, columns = _names(keys)
        # The declared columns that hold numbers with a point.
        self.numbers: set[str] = set()
        self._count = len(objects.starts)
        require(0 < len(self.names) * self._count <= _MOST_CELLS)
        kinds = self._classify()
        self._kinds = np.zeros(len(self.names), np.uint8)
        for column, kind in zip(*np.divmod(np.flatnonzero(np.bincount(columns * 256 + kinds)), 256), strict=True):
            self._kinds[column] |= kind
        # For each column and row, the index of its member.
        slots = np.full(len(self.names) * self._count, -1, np.int32)
        places = columns * self._count + rows
        slots[places] = np.arange(len(places), dtype=np.int32)
        require(np.count_nonzero(slots >= 0) == len(places))
        slots[places[kinds == _NULL]] = -1
        is_valid = pa.py_buffer(np.packbits(slots >= 0, bitorder="little"))
        self._slots = pa.Array.from_buffers(pa.int32(), len(slots), [is_valid, pa.py_buffer(slots)])
        self._kind_of_column = self._kinds.take(columns) * (kinds != _NULL)
        self._cast: dict[pa.DataType, pa.Array] = {}

    def batch(self) -> pa.RecordBatch:
        declared = declared_types(self._config.types, self.names)
        # Names that differ only in letter case could be declared differently from row to row.
        require(not declared or len({name.casefold() for name in self.names}) == len(self.names))
        arrays = []
        for index, (name, kind) in enumerate(zip(self.names, self._kinds.tolist(), strict=True)):
            slots = self._slots.slice(index * self._count, self._count)
            if kind == _NULL:
                arrays.append(pa.nulls(self._count))
            elif name in declared:
                arrays.append(self._declared(name, kind, slots, declared[name]))
            else:
                arrays.append(self._inferred(name, kind, slots))
        return pa.record_batch(arrays, self.names)

    def _classify(self) -> np.ndarray[Any, np.dtype[np.uint8]]:
        data, starts, ends = self._objects.data, self._starts, self._ends
        codes = np.frombuffer(data, np.uint8)
        kinds = _KINDS.take(codes.take(starts))
        is_text = kinds == _TEXT
        require(((codes.take(ends - 1) == QUOTE) | ~is_text).all())
        # The values as written, but strings without their quotes.
        self._cells = cells = self._objects.between(starts + is_text, ends - is_text)
        if BACKSLASH in data:
            escapes = np.flatnonzero(codes[: ends[-1]] == BACKSLASH)
            holders = np.searchsorted(ends, escapes, "right")
            kinds[holders[is_text[holders] & (escapes >= starts[holders])]] = _ESCAPED
        words = cells.take(np.flatnonzero((kinds == _NULL) | (kinds == _BOOLEAN)))
        require(set(pc.unique(words).to_pylist()) <= {"null", "true", "false"})

        numbers = np.flatnonzero(kinds == _INTEGER)
        is_whole = _matching(cells.take(numbers), f"^(?:{_INTEGERS})$")
        is_long = (ends - starts).take(numbers) > FLOAT_DIGITS
        kinds[numbers[is_whole & is_long]] = _LONG_INTEGER
        others = numbers[~is_whole]
        kinds[others] = np.where(_matching(cells.take(others), _WITH_FRACTION), _FLOAT, _OTHER)
        self._has_long_floats = bool((is_long & ~is_whole).any())
        return kinds

    def _inferred(self, name: str, kind: int, slots: pa.Array) -> pa.Array:
        if kind == _TEXT:
            return self._cells.take(slots)
        if kind == _BOOLEAN:
            return pc.equal(self._cells.take(slots), "true")
        if kind == _INTEGER:
            return self._numbers(pa.int64(), [_INTEGER]).take(slots)
        if kind in (_LONG_INTEGER, _INTEGER | _LONG_INTEGER):
            with suppress(pa.ArrowInvalid):
                return self._cells.take(slots).cast(pa.int64())
        if kind in (_FLOAT, _INTEGER | _FLOAT) and (not self._has_long_floats or fits_float(self._cells.take(slots))):
            return self._numbers(pa.float64(), [_FLOAT, _INTEGER | _FLOAT]).take(slots)
        array = self._as_array(slots)
        if not kind & ~_STRINGS:
            return _spread(pa.array(orjson.loads(array), pa.string()), slots)
        if kind & (_NESTED | _STRINGS | _BOOLEAN) and (texts := _rewritten(array)) is not None:
            return pa.ExtensionArray.from_storage(pa.json_(), _spread(texts, slots))
        return _spread(to_column(name, DECODER.decode(array.decode()), mixed_as_json=True), slots)

    def _declared(self, name: str, kind: int, slots: pa.Array, type_: pa.DataType) -> pa.Array:
        if not kind & ~_STRINGS and type_ != pa.json_():
            return self._inferred(name, kind, slots)
        cells = self._cells.take(slots)
        if not kind & ~(_BOOLEAN | _INTEGER):
            return cells
        is_numeric = not kind & ~_NUMBERS and family(type_) in _NUMERIC and not self._config.decimal
        if is_numeric and all_match(cells, r"-?\d{1,20}(?:\.\d{1,20})?"):
            self.numbers.update([name] if kind & _FLOAT else [])
            return cells
        array = self._as_array(slots)
        if kind & ~_STRINGS == _NESTED and type_ == pa.json_() and (rewritten := _rewritten(array)) is not None:
            return _spread(rewritten, slots)
        texts, points = zip(*(as_declared(v, type_, self._config) for v in DECODER.decode(array.decode())), strict=True)
        self.numbers.update([name] if any(points) else [])
        return _spread(pa.array(texts, pa.string()), slots)

    def _numbers(self, type_: pa.DataType, kinds: Sequence[int]) -> pa.Array:
        """The value of each member in the columns of these kinds. There may be hundreds, so they share one cast."""
        if type_ not in self._cast:
            members = np.flatnonzero(np.logical_or.reduce([self._kind_of_column == kind for kind in kinds]))
            found = self._cells.take(members).cast(type_).to_numpy()
            values = np.zeros(len(self._cells), found.dtype)
            values[members] = found
            self._cast[type_] = pa.array(values)
        return self._cast[type_]

    def _as_array(self, slots: pa.Array) -> bytes:
        """A column's values, without its nulls, as the text of one JSON array."""
        members: Places = slots.drop_null().to_numpy()
        return _array(self._objects.between(self._starts.take(members), self._ends.take(members)))


def _names(keys: pa.Array) -> tuple[list[str], Places]:
    """The distinct names in order, and the index of each key among them."""
    encoded = keys.dictionary_encode()
    spelled = orjson.loads(_array(encoded.dictionary))
    require(len(spelled) == len(encoded.dictionary) and set(map(type, spelled)) <= {str})
    indices = {name: index for index, name in enumerate(dict.fromkeys(spelled))}
    return list(indices), np.array([indices[name] for name in spelled], np.intp).take(encoded.indices.to_numpy())


def _rewritten(array: bytes) -> pa.Array | None:
    """The items of a JSON array, as `dumps` writes them. None if orjson may have rounded a number or dropped a key."""
    try:
        texts = json_texts(orjson.loads(array))
    except orjson.JSONDecodeError:
        return None
    if (written := _array(texts)) == array or written.translate(None, b" ") == array.translate(None, b" \t\r\n"):
        return texts
    # A key that is dropped takes its colon with it.
    has_all_keys = written.count(b":") == array.count(b":") and not re.search(rb"\\u003[aA]", array)
    return texts if has_all_keys and not may_round(array) else None


def _array(texts: pa.Array) -> bytes:
    return b"[%b]" % pc.binary_join(pa.ListArray.from_arrays([0, len(texts)], texts), ",")[0].as_buffer()


def _spread(values: pa.Array, slots: pa.Array) -> pa.Array:
    """Puts the nulls back among the values."""
    if not slots.null_count:
        return values
    is_valid = slots.is_valid().to_numpy(zero_copy_only=False)
    return values.take(pa.array(np.cumsum(is_valid) - 1, mask=~is_valid))


def _matching(texts: pa.Array, pattern: str) -> np.ndarray[Any, np.dtype[np.bool_]]:
    return np.asarray(pc.match_substring_regex(texts, pattern).to_numpy(zero_copy_only=False))
