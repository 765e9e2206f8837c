"""The grammar of CSV records.

Arrow parses the cells, but it lets an unclosed quote swallow the following rows, and it gives no line numbers.
This module finds where each record starts and ends.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

_LINE_END = r"(?:\r\n|\r|\n)"
# A match can start only where a line starts. Trying each byte of a long, unfinished line would take hours.
LINE = re.compile(rf"(?<![^\r\n])[^\r\n]*+{_LINE_END}".encode())
# RE2 is fast only while its states fit in its cache.
_LONGEST_PATTERN = 1 << 15


class CsvRecord(NamedTuple):
    line: int
    # As written, quotes included.
    cells: list[bytes]
    # The offset just past its line end.
    end: int

    @property
    def is_blank(self) -> bool:
        return not b"".join(self.cells).strip(b" \t")


@dataclass(frozen=True)
class CsvDialect:
    delimiter: str = ","
    quote: str = '"'
    escape: str = ""
    # Whether spaces follow each delimiter, and so are no part of the cell.
    spaced: bool = False

    def records(self, data: bytes, line: int, start: int = 0) -> Iterator[CsvRecord]:
        """Yield records, and stop at the first record that is incomplete or wrongly quoted."""
        delimiter = self.delimiter.encode()
        while found := self._record.match(data, start):
            text, start = found[1], found.end()
            yield CsvRecord(line, self._cell.findall(text + delimiter), start)
            line += 1 + text.count(b"\n") + text.count(b"\r") - text.count(b"\r\n")

    def value(self, cell: bytes) -> str:
        text = cell.decode(errors="replace")
        if self.is_quoted(cell):
            text = text[1:-1].replace(self.quote * 2, self.quote)
        return re.sub(f"{re.escape(self.escape)}(.)", r"\1", text) if self.escape else text

    def is_quoted(self, cell: bytes) -> bool:
        return bool(self.quote) and cell.startswith(self.quote.encode())

    def whole_records(self, data: bytes, is_last: bool) -> tuple[int, bool]:
        """The length of the well-formed records that `data` starts with, and whether Arrow can parse them as is."""
        # A CR at the very end may be half of a CRLF.
        end = len(data) if is_last else _line_start(data, len(data) - data.endswith(b"\r"))
        if not self.spaced:
            cut, quotes = end, _places(data, self.quote, end)
            # An odd number of quotes most likely means that the last line break is inside a cell.
            if len(quotes) % 2:
                cut = _line_start(data, int(quotes[-1]))
                quotes = quotes[: np.searchsorted(quotes, cut)]
            if cut and (self._is_usual(data, cut, quotes) or _matches(data, cut, self._clean_records)):
                return cut, True
        found = self._any_records.match(data, 0, end)
        return found.end() if found else 0, False

    def count_if_matching(self, data: bytes, patterns: Sequence[str | None]) -> int | None:
        """The number of records, if each has one cell for each pattern, and matches it. None stands for any cell."""
        if self.delimiter not in ",;\t|" or self.quote not in ('"', "") or self.escape:
            return None
        bare = rf"[^{_hex(self.delimiter + self.quote)}\r\n]*"
        has_quotes = bool(self.quote) and b'"' in data
        text = rf'{bare}|"(?:[^"\r\n]|"")*"' if has_quotes else bare
        if self._all_match(data, [text if pattern is None else pattern for pattern in patterns]):
            return _count(data, "\n", len(data))
        # Fewer files put numbers or line breaks in quotes, and they need a longer pattern and a slower count.
        cells = [f"{bare}|{self._quoted()}" if pattern is None else _also_quoted(pattern) for pattern in patterns]
        if not (has_quotes and self._all_match(data, cells)):
            return None
        quotes_before = np.searchsorted(_places(data, '"', len(data)), _places(data, "\n", len(data)))
        return int(np.count_nonzero(quotes_before % 2 == 0))

    def _all_match(self, data: bytes, cells: Sequence[str]) -> bool:
        row = _hex(self.delimiter).join(f"(?:{cell})" for cell in cells)
        return len(row) <= _LONGEST_PATTERN and _matches(data, len(data), rf"^(?:{row}\r?\n)*$")

    def _is_usual(self, data: bytes, end: int, quotes: npt.NDArray[np.intp]) -> bool:
        """Whether quotes only enclose cells, and no line starts like a blank row. Faster than `_clean_records`."""
        if (self.escape and self.escape.encode() in data) or len(quotes) % 2 or data[end - 1] not in b"\r\n":
            return False
        codes = np.frombuffer(data, np.uint8, end)
        beside = codes.take(quotes[::2] - 1).tobytes() + codes.take(quotes[1::2] + 1).tobytes()
        if beside.translate(None, f"\r\n{self.delimiter}{self.quote}".encode()):
            return False
        controls = np.flatnonzero(codes[:-1] <= 13)
        firsts = data[:1] + codes[controls[codes[controls] != 9] + 1].tobytes()
        return not any(char.encode() in firsts for char in f" \t{self.delimiter}")

    @cached_property
    def _record(self) -> re.Pattern[bytes]:
        return re.compile(f"({self._row}){_LINE_END}".encode())

    @cached_property
    def _any_records(self) -> re.Pattern[bytes]:
        return re.compile(f"(?:{self._row}{_LINE_END})*+".encode())

    @cached_property
    def _cell(self) -> re.Pattern[bytes]:
        return re.compile((self._padded_cell("(") + _hex(self.delimiter)).encode())

    @property
    def _row(self) -> str:
        cell = self._padded_cell("(?:")
        return f"{cell}(?:{_hex(self.delimiter)}{cell})*+"

    def _padded_cell(self, group: str) -> str:
        before, after = " *+" if self.spaced else "", "" if self.delimiter == " " else " *+"
        return f"{before}{group}{self._quoted('+')}|{self._bare(self.quote, '+')}|){after}"

    @cached_property
    def _clean_records(self) -> str:
        """An RE2 pattern that checks, in one fast pass, that no row is blank and nothing follows a closing quote."""
        delimiter, blanks = _hex(self.delimiter), " \t".replace(self.delimiter, "")
        cell = f"(?:{self._quoted()}|{self._bare(self.quote)}|)"
        filled = f"(?:{self._quoted()}|{self._bare(self.quote + blanks)}|[{blanks}]+{self._bare(blanks)})"
        return rf"^(?:(?:(?:[{blanks}]*{delimiter})*{filled}(?:{delimiter}{cell})*)?[\r\n])*$"

    def _quoted(self, possessive: str = "") -> str:
        if not self.quote:
            return r"[^\x00-\xff]"
        quote, run = _hex(self.quote), f"[^{_hex(self.quote + self.escape)}]*{possessive}"
        return f"{quote}{run}(?:(?:{quote}{quote}{self._escaped}){run})*{possessive}{quote}"

    def _bare(self, not_first: str, possessive: str = "") -> str:
        ends = _hex(self.delimiter + self.escape + "\r\n")
        rest = f"(?:[^{ends}]{self._escaped})" if self.escape else f"[^{ends}]"
        return f"(?:[^{ends}{_hex(not_first)}]{self._escaped}){rest}*{possessive}"

    @property
    def _escaped(self) -> str:
        return rf"|{_hex(self.escape)}[\x00-\xff]" if self.escape else ""


def count_lines(data: bytes, end: int) -> int:
    if data.find(b"\r", 0, end) < 0:
        return _count(data, "\n", end)
    codes = np.frombuffer(data, np.uint8, end)
    lone_returns = np.count_nonzero((codes[:-1] == 13) & (codes[1:] != 10)) + (codes[-1] == 13)
    return _count(data, "\n", end) + int(lone_returns)


def _also_quoted(pattern: str) -> str:
    """A pattern that allows NULL ends in `|`. In quotes, an empty cell is not NULL."""
    return f'{pattern}|"(?:{pattern.removesuffix("|")})"' if pattern else ""


def _line_start(data: bytes, position: int) -> int:
    newline = data.rfind(b"\n", 0, position)
    return max(newline, data.rfind(b"\r", newline + 1, position)) + 1


def _places(data: bytes, char: str, end: int) -> npt.NDArray[np.intp]:
    is_there = char and char.encode() in data
    return np.flatnonzero(np.frombuffer(data, np.uint8, end) == ord(char)) if is_there else np.empty(0, np.intp)


def _count(data: bytes, char: str, end: int) -> int:
    return int(np.count_nonzero(np.frombuffer(data, np.uint8, end) == ord(char)))


def _matches(data: bytes, end: int, pattern: str) -> bool:
    offsets = pa.py_buffer(np.array([0, end], np.int32))
    text = pa.Array.from_buffers(pa.binary(), 1, [None, offsets, pa.py_buffer(data)])
    return bool(pc.match_substring_regex(text, pattern)[0].as_py())


def _hex(chars: str) -> str:
    return "".join(f"\\x{ord(char):02x}" for char in chars)
