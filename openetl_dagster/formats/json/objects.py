"""Finds the keys and values of many JSON objects at once, without a Python object for each.

The JSON readers of Arrow, Polars and DuckDB round long numbers, or lose the order of nested keys, or let a repeated key
pass. So this finds where each value is written, and leaves the values to `columns`.
"""

import re
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from openetl_dagster.formats.file import MAX_DEPTH
from openetl_dagster.types.spans import spans

Places = npt.NDArray[np.intp]
QUOTE, _BACKSLASH = b'"\\'
_COMMA, _COLON, _OPEN, _CLOSE, _NEWLINE, _SPACE = b",:{}\n "
# Setting this bit turns [ and ] into { and }.
_CURLY = 32
_MOST_SPACES = 64


class IrregularError(ValueError):
    """The text may be wrong, so Python's decoder must read it, which can name the fault."""


def require(condition: object) -> None:
    if not condition:
        raise IrregularError


@dataclass(frozen=True)
class Objects:
    """The whole objects that `data` starts with. All numbers are offsets in it."""

    data: bytes
    starts: Places
    ends: Places
    # Whether something other than an object follows them, such as the end of their array.
    is_last: bool
    # Where the brackets, commas and colons are, apart from those in strings and in nested values.
    marks: Places
    newlines: Places
    backslashes: Places

    def between(self, starts: Places, ends: Places) -> pa.Array:
        """The text of some stretches, which must be in order."""
        return spans(pa.py_buffer(self.data), starts, ends, pa.string())

    def require_separator(self, separator: re.Pattern[str]) -> None:
        gaps = pc.unique(self.between(self.ends[:-1], self.starts[1:]))
        require(all(map(separator.fullmatch, gaps.to_pylist())))

    def members(self) -> tuple[Places, pa.Array, Places, Places]:
        """For each member: the index of its object, its key as written, and where its value starts and ends."""
        codes = np.frombuffer(self.data, np.uint8)
        marks, chars = self.marks, codes.take(self.marks)
        require((codes.take(self.starts) == _OPEN).all() and (codes.take(self.ends - 1) == _CLOSE).all())
        is_colon, is_open = chars == _COLON, chars == _OPEN
        is_empty = is_open[:-1] & (chars[1:] == _CLOSE) & (marks[1:] - marks[:-1] == 1)
        # Exactly the marks that start a key are followed by a colon.
        require((((is_open | (chars == _COMMA))[:-1] & ~is_empty) == is_colon[1:]).all())
        colons = np.flatnonzero(is_colon)
        counts = np.diff(np.searchsorted(colons, np.flatnonzero(chars == _CLOSE)), prepend=0)
        middles = marks.take(colons)
        keys = self.between(marks.take(colons - 1) + 1, middles)
        starts, ends = _past_spaces(codes, middles + 1, 1), _past_spaces(codes, marks.take(colons + 1) - 1, -1) + 1
        require((starts < ends).all())
        return np.repeat(np.arange(len(counts)), counts), keys, starts, ends


def find_objects(data: bytes, most_rows: int, enough_bytes: int) -> Objects:
    """Stops at `most_rows` objects, or once they have `enough_bytes`, or at a bracket that closes their array."""
    codes = np.frombuffer(data, np.uint8)
    backslashes = np.flatnonzero(codes == _BACKSLASH) if _BACKSLASH in data else np.empty(0, np.intp)
    curly = codes | _CURLY
    in_string = _in_string(codes, backslashes)
    marks = np.flatnonzero(((codes == _COMMA) | (codes == _COLON) | (curly == _OPEN) | (curly == _CLOSE)) > in_string)
    chars = curly.take(marks)
    opens, closes = chars == _OPEN, chars == _CLOSE
    depths = np.cumsum(opens.view(np.int8) - closes.view(np.int8), dtype=np.int32)
    is_last = bool(depths.min(initial=0) < 0)
    last = np.flatnonzero((closes & (depths == 0))[: np.argmax(depths < 0) if is_last else None])
    starts, ends = marks[opens & (depths == 1)][: len(last)], marks[last] + 1
    count = min(len(last), most_rows, int(np.searchsorted(np.cumsum(ends - starts), enough_bytes)) + 1)
    size, used = (int(ends[count - 1]), last[count - 1] + 1) if count else (0, 0)

    require(depths[:used].max(initial=0) <= MAX_DEPTH)
    controls = np.flatnonzero(codes[:size] < _SPACE)
    require(not in_string.take(controls).any())
    require(not codes.take(controls).tobytes().strip(b"\t\r\n"))
    pa.StringArray.from_buffers(1, pa.py_buffer(np.array([0, size], np.int32)), pa.py_buffer(data)).validate(full=True)
    own = marks.take(np.flatnonzero((depths + closes)[:used] == 1))
    newlines = controls[codes.take(controls) == _NEWLINE]
    return Objects(data, starts[:count], ends[:count], is_last, own, newlines, backslashes)


def _in_string(codes: npt.NDArray[np.uint8], backslashes: Places) -> npt.NDArray[np.bool_]:
    """Whether an odd number of quotes has come by each byte. As in simdjson, this counts them 64 bytes at a time."""
    is_quote = codes == QUOTE
    # In a run of backslashes, every second one escapes the next character.
    runs = np.maximum.accumulate(np.where(np.diff(backslashes, prepend=-2) > 1, backslashes, 0))
    is_quote[1:][backslashes[((backslashes - runs) % 2 == 0) & (backslashes < len(codes) - 1)]] = False
    quotes = np.packbits(is_quote, bitorder="little")
    words = np.pad(quotes, (0, -len(quotes) % 8)).view("<u8")
    for shift in (1, 2, 4, 8, 16, 32):
        words ^= words << shift
    words[1:] ^= -np.bitwise_xor.accumulate(words[:-1] >> 63)
    return np.unpackbits(words.view(np.uint8), count=len(codes), bitorder="little").view(np.bool_)


def _past_spaces(codes: npt.NDArray[np.uint8], places: Places, step: int) -> Places:
    blank = np.flatnonzero(codes.take(places) <= _SPACE)
    for _ in range(_MOST_SPACES):
        if not len(blank):
            return places
        places[blank] += step
        blank = blank[codes.take(places[blank]) <= _SPACE]
    raise IrregularError
