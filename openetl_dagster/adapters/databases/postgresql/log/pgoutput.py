"""Reads the keys out of pgoutput's messages (protocol 1), many messages at a time."""

import struct
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from openetl_dagster.types.errors import AdapterError, ErrorCode

BEGIN, RELATION, INSERT, UPDATE, DELETE = KINDS = b"BRIUD"
# A message about a table starts with its kind and the table's id.
HEAD_BYTES = 5
_NEW, _OLD_KEY, _OLD_ROW, _TEXT, _NULL, _UNCHANGED = b"NKOtnu"
_BEGIN_BYTES = 21
_PADDING = bytes(8)


class Attribute(NamedTuple):
    name: str
    type: int
    # Whether the column is part of the replica identity, so that an update or delete logs its old value.
    identifies: bool


class MessageKeys(NamedTuple):
    """The text of each key column, for each message. NULL where the message does not give it."""

    new: list[pa.Array]
    old: list[pa.Array]
    has_new: np.ndarray
    has_old: np.ndarray


class Transactions(NamedTuple):
    # The LSN of each transaction's commit record.
    commits: np.ndarray
    times: np.ndarray
    ids: np.ndarray


def malformed(what: str) -> AdapterError:
    message = f"PostgreSQL's log has a message that is not valid pgoutput: {what}."
    return AdapterError(f"{message} Run with --full-refresh to go past it.", ErrorCode.DOWNLOAD_FAILED)


class Messages:
    def __init__(self, messages: pa.Array) -> None:
        messages = messages.cast(pa.large_binary())
        _, offsets, content = messages.buffers()
        bounds = np.frombuffer(offsets, np.int64)[messages.offset : messages.offset + len(messages) + 1]
        self._starts, self._ends = bounds[:-1], bounds[1:]
        # The padding lets a number be read at any offset up to the end.
        self._bytes = b"".join([memoryview(content or b""), _PADDING])
        if (self._ends - self._starts < HEAD_BYTES).any():
            raise malformed("it is cut short")
        self.kinds = self._numbers(self._starts, 1)
        if not np.isin(self.kinds, list(KINDS)).all():
            raise malformed("its kind is unknown")
        # Meaningless for the start of a transaction.
        self.tables = self._numbers(self._starts + 1, 4)

    def transactions(self) -> Transactions:
        begins = self.kinds == BEGIN
        starts = self._starts[begins]
        if (self._ends[begins] - starts != _BEGIN_BYTES).any():
            raise malformed("the start of a transaction has the wrong length")
        return Transactions(self._numbers(starts + 1, 8), self._numbers(starts + 9, 8), self._numbers(starts + 17, 4))

    def runs(
        self, tables: Collection[int], known: dict[int, list[Attribute]]
    ) -> Iterator[tuple[list[Attribute], np.ndarray]]:
        """The indexes of these tables' changes, in runs with the same columns. Keeps `known` up to date."""
        about = (self.kinds != BEGIN) & np.isin(self.tables, list(tables))
        for table in np.unique(self.tables[about]).tolist():
            own = np.flatnonzero(about & (self.tables == table))
            for run in np.split(own, np.flatnonzero(self.kinds[own] == RELATION)):
                if run.size and self.kinds[run[0]] == RELATION:
                    known[table], run = self._attributes(run[0]), run[1:]
                if run.size and table not in known:
                    raise malformed("a change comes before its table's columns")
                if run.size:
                    yield known[table], run

    def keys(self, numbers: np.ndarray, width: int, columns: Sequence[int]) -> MessageKeys:
        """`width` is the table's number of columns."""
        kinds, ends, at = self.kinds[numbers], self._ends[numbers], self._starts[numbers] + HEAD_BYTES
        has_old, has_new = np.isin(self._numbers(at, 1), (_OLD_KEY, _OLD_ROW)), kinds != DELETE
        if (has_old & (kinds == INSERT)).any() or not (has_old | has_new).all():
            raise malformed("a change has the wrong kind of row")
        old = self._row(at, ends, has_old, width, columns)
        if (self._numbers(at[has_new], 1) != _NEW).any():
            raise malformed("a change lacks its new row")
        new = self._row(at, ends, has_new, width, columns)
        if (at != ends).any():
            raise malformed("there are bytes after its last value")
        return MessageKeys(new, old, has_new, has_old)

    def _row(
        self, places: np.ndarray, ends: np.ndarray, present: np.ndarray, width: int, columns: Sequence[int]
    ) -> list[pa.Array]:
        """Walks a column at a time through the rows that are present, and moves `places` past them."""
        if not present.any():
            return [pa.nulls(len(places), pa.string()) for _ in columns]
        at, ends, found = places[present] + 3, ends[present], {}
        if (at > ends).any() or (self._numbers(at - 2, 2) != width).any():
            raise malformed("a row has the wrong number of values")
        for column in range(width):
            marks = self._numbers(at, 1)
            is_text = marks == _TEXT
            starts = at + 1 + 4 * is_text
            at = starts + self._numbers(at + 1, 4) * is_text
            if (at > ends).any() or not (is_text | (marks == _NULL) | (marks == _UNCHANGED)).all():
                raise malformed("a value is cut short, or of an unknown kind")
            if column in columns:
                found[column] = self._texts(starts, at, is_text, present)
        places[present] = at
        return [found[column] for column in columns]

    def _texts(self, starts: np.ndarray, ends: np.ndarray, is_text: np.ndarray, present: np.ndarray) -> pa.Array:
        # Every second item of this array is a value, and the others are what lies between.
        buffers = [None, pa.py_buffer(np.column_stack([starts, ends]).ravel()), pa.py_buffer(self._bytes)]
        pieces = pa.Array.from_buffers(pa.large_binary(), 2 * len(starts) - 1, buffers)
        given = present.copy()
        given[present] = is_text
        try:
            return pieces.take(pa.array(2 * np.cumsum(present) - 2, mask=~given)).cast(pa.string())
        except pa.ArrowInvalid:
            raise malformed("a key is not UTF-8") from None

    def _attributes(self, number: int) -> list[Attribute]:
        message = self._bytes[self._starts[number] + HEAD_BYTES : self._ends[number]]
        try:
            # After the schema's and the table's name come the replica identity, and the number of columns.
            at = message.index(0, message.index(0) + 1) + 4
            attributes = []
            for _ in range(*struct.unpack_from("!H", message, at - 2)):
                end = message.index(0, at + 1)
                type_, _ = struct.unpack_from("!Ii", message, end + 1)
                attributes.append(Attribute(message[at + 1 : end].decode(), type_, bool(message[at] & 1)))
                at = end + 9
        except (ValueError, struct.error):
            raise malformed("a table's description is cut short") from None
        return attributes

    def _numbers(self, places: np.ndarray, size: int) -> np.ndarray:
        """The big-endian number at each place."""
        everywhere = np.ndarray((len(self._bytes) - size + 1,), f">u{size}", self._bytes, strides=(1,))
        return np.asarray(everywhere[places], np.int64)
