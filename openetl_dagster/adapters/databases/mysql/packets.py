"""Receives a result's rows in large blocks, since the driver's work on each row takes far longer than its transfer.

A row is one packet: three bytes of length, one byte that counts the packets, and then its values.
"""

import re
import struct
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pymysql.err import raise_mysql_exception

from openetl_dagster.types.spans import spans

Places = NDArray[np.intp]

_SMALL_BLOCK, _LARGE_BLOCK = 2**18, 2**23
# With more zero bytes in a block, walking from packet to packet is quicker than guessing.
_MOST_GUESSES = 2**19
# A packet of this length is continued by the next.
_FULL = 0xFFFFFF
_EOF, _ERROR = 0xFE, 0xFF
# How a result ends. A row may look the same, which only makes its block shorter.
_LAST_PACKET = re.compile(rb"\0.(?:\xfe.{4}\Z|\xff..#)", re.DOTALL)
_LAST_PACKET_BYTES = 2048
_header = struct.Struct("<I").unpack_from


@dataclass(frozen=True)
class Rows:
    data: NDArray[np.uint8]
    starts: Places
    ends: Places

    def between(self, starts: Places, ends: Places, missing: NDArray[np.bool_] | None = None) -> pa.Array:
        """These pieces of `data`, which must be in order."""
        return spans(pa.py_buffer(self.data), starts, ends, pa.large_binary(), missing)

    def checksum(self) -> int:
        """The sum of `checksum_sql` over these rows."""
        return sum(map(zlib.crc32, self.between(self.starts, self.ends).to_numpy(zero_copy_only=False)))


def checksum_sql(values: list[str]) -> str:
    """The CRC32 of the packet in which a row with these byte strings is sent."""

    def sent(value: str) -> str:
        size = f"LENGTH({value})"
        two, three, eight = (f"REVERSE(UNHEX(LPAD(HEX({size}), {2 * width}, '0')))" for width in (2, 3, 8))
        return (
            f"CASE WHEN {size} < 251 THEN CHAR({size}) WHEN {size} < {2**16} THEN CONCAT(X'FC', {two}) "
            f"WHEN {size} < {2**24} THEN CONCAT(X'FD', {three}) ELSE COALESCE(CONCAT(X'FE', {eight}), X'FB') END"
        )

    parts = ", ".join(f"{sent(value)}, {value}" for value in values)
    return f"CRC32(CONCAT_WS(X'', {parts}))"


def read_rows(receive: Callable[[memoryview], int], most: int) -> Iterator[Rows]:
    """Yields up to `most` rows at a time. `receive` fills the start of a buffer."""
    rest, size = np.empty(0, np.uint8), _SMALL_BLOCK
    while True:
        data = _fill(receive, rest, max(size, 2 * len(rest)))
        starts, ends = _whole_packets(data)
        rest = data[ends[-1] :] if len(ends) else data
        is_last = len(ends) > 0 and _is_last(data[starts[-1] : ends[-1]])
        count = len(starts) - is_last
        for first in range(0, count, most):
            rows = slice(first, min(first + most, count))
            yield Rows(data, starts[rows], ends[rows])
        if is_last:
            return
        # A little less than `most` rows, so that no small batch is left over.
        size = min(max(int(0.95 * most * len(data) / max(count, 1)), _SMALL_BLOCK), _LARGE_BLOCK)


def _fill(receive: Callable[[memoryview], int], rest: NDArray[np.uint8], size: int) -> NDArray[np.uint8]:
    """Gives `rest` and what follows it, up to `size` bytes or what may be the end of the result."""
    # Unlike NumPy, Arrow uses freed memory again, which spares the system a fault for each page.
    data = np.frombuffer(pa.allocate_buffer(size), np.uint8)
    data[: len(rest)], filled, view = rest, len(rest), data.data
    while filled < size:
        filled += receive(view[filled:])
        if _LAST_PACKET.search(view, max(filled - _LAST_PACKET_BYTES, 0), filled):
            break
    return data[:filled]


def _is_last(packet: NDArray[np.uint8]) -> bool:
    if packet[0] == _ERROR:
        raise_mysql_exception(packet.tobytes())
    return bool(packet[0] == _EOF and len(packet) < 9)


def _whole_packets(data: NDArray[np.uint8]) -> tuple[Places, Places]:
    """Where the contents of each start and end. The packets of a very long row are joined in place."""
    heads, view = _short_packets(data), data.data
    starts, ends, place = list[int](), list[int](), int(heads[-1])
    while place + 4 <= len(view):
        start, joints = place + 4, list[int]()
        while (length := _header(view, place)[0] & _FULL) == _FULL and place + 8 + length <= len(view):
            joints.append(place := place + 4 + length)
        if length == _FULL or (place := place + 4 + length) > len(view):
            break
        for joint in joints:
            view[start + 4 : joint + 4], start = view[start:joint], start + 4
        starts.append(start)
        ends.append(place)
    return np.append(heads[:-1] + 4, np.array(starts, np.intp)), np.append(heads[1:], np.array(ends, np.intp))


def _short_packets(data: NDArray[np.uint8]) -> Places:
    """Where the first few packets begin, and at best all of them. It guesses, and gives only what it can confirm."""
    # The length of a packet below 64 kB ends in a zero byte, and values hold few of those.
    if len(data) < 2**12 or np.count_nonzero(zeros := data[2:-1] == 0) > _MOST_GUESSES:
        return np.zeros(1, np.intp)
    headers, heads = np.ndarray(len(data) - 3, "<u4", data, strides=(1,)), np.flatnonzero(zeros)
    own = headers[heads]
    ends = heads + 4 + (own & _FULL)
    # A real packet is followed by the one with the next number, and follows another.
    is_likely = (headers[np.minimum(ends, len(headers) - 1)] ^ (own + 2**24)) >> 16 == 0
    is_likely &= ends < len(headers)
    heads, ends = heads[is_likely], ends[is_likely]
    # Few wrong guesses are left, so the packet before is one of the last two.
    earlier = np.append([0, 0], ends)
    follows = (heads == earlier[1:-1]) | (heads == earlier[:-2])
    heads, ends = heads[follows], np.append(0, ends[follows])
    # Each that begins where the one before has ended is certain.
    return ends[: np.argmin(np.append(heads == ends[:-1], False)) + 1]
