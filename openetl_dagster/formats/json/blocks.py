"""Reads JSON rows a block at a time. A block with a bad or unusual row is left to be read row by row."""

import re
from collections.abc import Generator
from contextlib import closing, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from openetl_dagster.formats.ahead import LARGE_BLOCK
from openetl_dagster.formats.decoding import utf8_chunks
from openetl_dagster.formats.file import MAX_RECORD_SIZE, TOO_LARGE, File
from openetl_dagster.formats.json.columns import Columns
from openetl_dagster.formats.json.objects import Objects, Places, find_objects, require
from openetl_dagster.formats.json.scanner import Scanner
from openetl_dagster.formats.options import FormatOptions
from openetl_dagster.formats.spooled import CHUNK_ROWS, CHUNK_SIZE, Rows
from openetl_dagster.types.errors import BadValueError

_FAULTS = (ValueError, TypeError, ArithmeticError, RecursionError, BadValueError)
_NEXT_LINE = re.compile(r"[ \t]*\n[ \t\n]*")
_NEXT_ITEM = re.compile(r"[ \t\r\n]*,[ \t\r\n]*")
_NEXT_DOCUMENT = re.compile(r"[ \t\r\n]*")
# Less text than this is read faster row by row.
FEWEST_BYTES = 1 << 13


class Lines(NamedTuple):
    # Each line ends in LF, except perhaps the file's last.
    data: bytes
    line: int


def cut_lines(file: File, encoding: str | None) -> Generator[Lines, None, None]:
    rest, line, after_return = b"", 1, False
    with closing(utf8_chunks(file, encoding)) as chunks:
        for chunk in chunks:
            text, after_return = chunk.removeprefix(b"\n") if after_return else chunk, chunk.endswith(b"\r")
            rest += text.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in text else text
            ends = np.flatnonzero(np.frombuffer(rest, np.uint8) == ord("\n")) + 1
            sizes, start = np.diff(ends, prepend=0) - 1, 0
            while len(filled := np.flatnonzero(sizes)) and (rows := _full_block(sizes[filled])):
                count = int(filled[rows - 1]) + 1
                yield Lines(rest[start : ends[count - 1]], line)
                start, ends, sizes, line = ends[count - 1], ends[count:], sizes[count:], line + count
            rest = rest[start:]
            if len(rest) > LARGE_BLOCK and len(ends):
                yield Lines(rest[: ends[-1] - start], line)
                rest, line = rest[ends[-1] - start :], line + len(ends)
            if len(rest) > MAX_RECORD_SIZE and len(rest.decode(errors="surrogateescape")) > MAX_RECORD_SIZE:
                raise file.error(TOO_LARGE, line)
    if rest:
        yield Lines(rest, line)


def _full_block(sizes: Places) -> int:
    """How many of the rows fill a block. 0 if there are too few."""
    count = min(int(np.searchsorted(np.cumsum(sizes[:CHUNK_ROWS]), CHUNK_SIZE)) + 1, CHUNK_ROWS)
    return count if count <= len(sizes) else 0


def read_lines(block: Lines, config: FormatOptions) -> Rows | None:
    with suppress(*_FAULTS):
        require(FEWEST_BYTES <= len(data := block.data) <= LARGE_BLOCK)
        found = find_objects(data, len(data), len(data))
        require(len(found.starts) and not (data[: found.starts[0]] + data[found.ends[-1] :]).strip(b" \t\n"))
        found.require_separator(_NEXT_LINE)
        lines = np.searchsorted(found.newlines, found.starts)
        require((lines == np.searchsorted(found.newlines, found.ends)).all())
        last = data.find(b"\n", found.ends[-1])
        edges = np.concatenate([[-1], found.newlines, [last if last >= 0 else len(data)]])
        return _rows(found, block.line + lines, edges[lines] + 1, edges[lines + 1], config)
    return None


class ObjectReader:
    """Reads the objects that come next in a document. Without `config`, it reads no blocks."""

    def __init__(self, scanner: Scanner, config: FormatOptions | None) -> None:
        self.scanner, self._config = scanner, config
        # How much text is likely to hold one block.
        self._window = 1 << 16
        # What is left of a block that is being read row by row.
        self._rows_left = self._size_left = 0

    def block(self, *, in_array: bool) -> Rows | None:
        """If this gives None, the next row must be read with `value`."""
        if self._config is None or (self._rows_left > 0 and self._size_left > 0):
            return None
        with suppress(*_FAULTS):
            require(self.scanner.peek() == "{")
            found, line = self._find(), self.scanner.line
            require(len(found.starts) and found.ends[-1] >= FEWEST_BYTES)
            found.require_separator(_NEXT_ITEM if in_array else _NEXT_DOCUMENT)
            lines = line + np.searchsorted(found.newlines, found.starts)
            rows = _rows(found, lines, found.starts, found.ends, self._config)
            size = int(found.ends[-1]) if found.data.isascii() else len(found.data[: found.ends[-1]].decode())
            self.scanner.skip(size, len(found.newlines))
            self._window = size + size // 16
            return rows
        self._rows_left, self._size_left = CHUNK_ROWS, CHUNK_SIZE
        return None

    def value(self) -> tuple[Any, str]:
        value, text = self.scanner.value()
        self._rows_left, self._size_left = self._rows_left - 1, self._size_left - len(text)
        return value, text

    def _find(self) -> Objects:
        while True:
            text = self.scanner.ahead(self._window)
            found = find_objects(text.encode(errors="surrogateescape"), CHUNK_ROWS, CHUNK_SIZE)
            is_full = _full_block(found.ends - found.starts)
            if is_full or found.is_last or len(text) < self._window or self._window == LARGE_BLOCK:
                return found
            self._window = min(self._window * 4, LARGE_BLOCK)


def _rows(found: Objects, lines: Places, starts: Places, ends: Places, config: FormatOptions) -> Rows:
    columns = Columns(found, config)
    return Rows(columns.batch(), pa.array(lines, pa.int64()), partial(found.between, starts, ends), columns.numbers)
