"""Cuts record batches to size, and turns them into bytes and back."""

from collections.abc import Generator, Iterator
from contextlib import closing

import pyarrow as pa

Batches = Generator[pa.RecordBatch, None, None]


def bounded(batch: pa.RecordBatch, most_bytes: int = 16 * 2**20) -> Iterator[pa.RecordBatch]:
    """The batch in pieces of at most that size, or of one row."""
    if batch.num_rows <= 1 or batch.nbytes <= most_bytes:
        yield batch
    else:
        yield from bounded(batch.slice(0, batch.num_rows // 2), most_bytes)
        yield from bounded(batch.slice(batch.num_rows // 2), most_bytes)


def to_bytes(batch: pa.RecordBatch) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as stream:
        stream.write_batch(batch)
    return bytes(sink.getvalue())


def from_bytes(data: bytes) -> pa.RecordBatch:
    return pa.ipc.open_stream(data).read_next_batch()


def skipping(batches: Batches, rows: int) -> Batches:
    with closing(batches):
        for batch in batches:
            if batch.num_rows > rows or not rows:
                yield batch.slice(rows)
            rows = max(rows - batch.num_rows, 0)
