"""Turns JSON-like records into batches on disk, where they wait until the columns of all records are known."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic, Protocol, TypeVar

import pyarrow as pa

from openetl_dagster.types.bad_rows import bisect
from openetl_dagster.types.errors import AdapterError, ErrorCode
from openetl_dagster.types.records import size_of

MAX_COLUMNS = 16384


class BatchStore(Protocol):
    """A `Spool`, or a class built on one. It finds the schema that fits all batches, and replays them in it."""

    def add(self, batch: pa.RecordBatch) -> None: ...


RecordT = TypeVar("RecordT")
StoreT = TypeVar("StoreT", bound=BatchStore)


class RecordBuffer(ABC, Generic[RecordT, StoreT]):
    """Holds one chunk of records in memory, and spills each full chunk to `store`.

    A subclass says how records become a batch. A record that cannot be converted is rejected, and the rest go on.
    """

    chunk_rows, chunk_bytes = 8192, 8 << 20

    def __init__(self, store: StoreT, on_bad_row: Callable[[AdapterError], None] | None = None) -> None:
        self.store, self.on_bad_row = store, on_bad_row
        self.pending: list[RecordT] = []
        # How many records have left `pending`, including the rejected ones.
        self.flushed = 0
        self._pending_bytes = 0

    def append(self, record: RecordT) -> None:
        self.pending.append(record)
        if len(self.pending) >= self.chunk_rows:
            self.flush()

    def extend(self, records: Iterable[RecordT], size: int) -> None:
        """Adds records that take about `size` bytes together."""
        self.pending += records
        self._pending_bytes += size
        if len(self.pending) >= self.chunk_rows or self._pending_bytes >= self.chunk_bytes:
            self.flush()

    def spill(self, records: Iterable[RecordT]) -> None:
        """Adds any number of records of unknown size, and leaves none of them in memory."""
        for chunk in chunks(records, size_of, self.chunk_rows, self.chunk_bytes):
            self.extend(chunk, self.chunk_bytes)

    def flush(self) -> None:
        records, first = self.pending, self.flushed
        self.pending, self._pending_bytes, self.flushed = [], 0, first + len(records)
        if not records:
            return
        for start, result in bisect(len(records), lambda start, size: self.convert(records[start : start + size])):
            if isinstance(result, AdapterError):
                self.reject(records[start], first + start, result)
            else:
                self.write(result)

    @abstractmethod
    def convert(self, records: Sequence[RecordT]) -> pa.RecordBatch:
        """Raises BadValueError if any record is bad. It is then called again on ever smaller ranges."""

    def write(self, batch: pa.RecordBatch) -> None:
        self.store.add(batch)

    def reject(self, record: RecordT, index: int, error: AdapterError) -> None:
        """`index` counts all records of this buffer, from 0."""
        if self.on_bad_row is None:
            raise error
        self.on_bad_row(error)


def chunks(
    records: Iterable[RecordT], measure: Callable[[RecordT], int], rows: int, size: int
) -> Iterator[list[RecordT]]:
    """A chunk ends once it has that many rows or bytes."""
    chunk, total = [], 0
    for record in records:
        chunk.append(record)
        total += measure(record)
        if len(chunk) >= rows or total >= size:
            yield chunk
            chunk, total = [], 0
    if chunk:
        yield chunk


def check_column_count(count: int) -> None:
    if count > MAX_COLUMNS:
        message = f"The records have over {MAX_COLUMNS:,} fields, which is the limit."
        raise AdapterError(message, ErrorCode.DOWNLOAD_FAILED)
