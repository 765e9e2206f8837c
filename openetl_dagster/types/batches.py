"""Cuts record batches to size, and turns them into bytes and back."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing

import pyarrow as pa

Batches = Generator[pa.RecordBatch, None, None]


def bounded(batch: pa.RecordBatch, most_bytes: int = 16 * 2**20) -> Iterator[pa.RecordBatch]:
    """Cuts the batch into pieces of at most `most_bytes`. A single row may be larger."""
    if batch.num_rows <= 1 or batch.nbytes <= most_bytes:
        yield batch
    else:
        yield from bounded(batch.slice(0, batch.num_rows // 2), most_bytes)
        yield from bounded(batch.slice(batch.num_rows // 2), most_bytes)


def joined(pieces: Batches, most_rows: int, enough_bytes: int = 8 * 2**20) -> Batches:
    """The same rows in batches of `most_rows`. A batch ends early once it holds `enough_bytes`."""
    with closing(gathered(pieces, most_rows, lambda row_bytes: enough_bytes)) as groups:
        yield from map(concatenated, groups)


def gathered(
    pieces: Batches, most_rows: int, enough_bytes: Callable[[float], int]
) -> Generator[list[pa.RecordBatch], None, None]:
    """The pieces of each batch that `joined` would give. `enough_bytes` is told how many bytes a row has."""
    pending, rows, size = list[pa.RecordBatch](), 0, 0
    with closing(pieces):
        for piece in pieces:
            while piece.num_rows:
                pending.append(head := piece.slice(0, most_rows - rows))
                piece, rows, size = piece.slice(head.num_rows), rows + head.num_rows, size + head.nbytes
                if rows == most_rows or size >= enough_bytes(size / rows):
                    yield pending
                    pending, rows, size = [], 0, 0
    if pending:
        yield pending


def concatenated(pieces: list[pa.RecordBatch]) -> pa.RecordBatch:
    """Empties the list, so that the rows are not held twice."""
    whole = pa.concat_batches(pieces) if len(pieces) > 1 else pieces[0]
    pieces.clear()
    return whole


def to_bytes(batch: pa.RecordBatch) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as stream:
        stream.write_batch(batch)
    return bytes(sink.getvalue())


def from_bytes(data: bytes) -> pa.RecordBatch:
    return pa.ipc.open_stream(data).read_next_batch()


def skipping(batches: Batches, rows: int) -> Batches:
    """Leaves out the first `rows` rows."""
    with closing(batches):
        for batch in batches:
            if batch.num_rows > rows or not rows:
                yield batch.slice(rows)
            rows = max(rows - batch.num_rows, 0)
