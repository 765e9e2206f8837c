"""Reads one table's ranges over several connections, all as of one snapshot, into one stage."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import TypeVar

from openetl_dagster.core.query import Query, RawRows
from openetl_dagster.core.source import ChunkedExtract
from openetl_dagster.core.target import RawStage
from openetl_dagster.engine.load.writer import StageWriter
from openetl_dagster.runtime.threads import interleave
from openetl_dagster.types.batches import Batches
from openetl_dagster.types.errors import AdapterError

T = TypeVar("T")
# More ranges than readers, so that a reader with a sparse one takes another.
_RANGES_A_READER = 4
_FEWEST_ROWS = 1000


class ParallelRead:
    def __init__(self, extract: ChunkedExtract, query: Query, readers: int, expected: int) -> None:
        self._extract, self._query = extract, query
        rows = max(expected // (readers * _RANGES_A_READER), _FEWEST_ROWS)
        is_plain = expected > rows and not query.sort and query.limit is None
        self._left = deque(replace(query, part=part) for part in (extract.split(query, rows) if is_plain else ()))
        self.readers = min(readers, len(self._left))
        # Ranges that have changed since the snapshot was taken. Only the main connection still sees them as they were.
        self._changed: list[Query] = []
        self._stopping = threading.Event()

    def stage(self, writer: StageWriter) -> None:
        with ExitStack() as stack:
            readers, stage = [self._extract.parallel_reader(stack) for _ in range(self.readers)], writer.stage
            raw = writer.raw_rows(self._extract, self._query)
            if raw and isinstance(stage, RawStage) and (opening := stage.raw_writers(raw, self.readers)):
                writer.passthrough = True
                with opening as writes:
                    copies = [self._copy(writer, *pair) for pair in zip(readers, writes, strict=True)]
                    deque(interleave(copies, self._stopping.set), 0)
            else:
                with closing(interleave(list(map(self._read, readers)), self._stopping.set)) as batches:
                    writer.write_batches(batches)
        for query in self._changed:
            writer.write(query)

    def _ranges(self, reader: ChunkedExtract) -> Iterator[Query]:
        while True:
            try:
                query = self._left.popleft()
            except IndexError:
                return
            if reader.sees(query):
                yield query
            else:
                self._changed.append(query)

    def _read(self, reader: ChunkedExtract) -> Batches:
        for query in self._ranges(reader):
            yield from reader.rows(query)

    def _copy(
        self, writer: StageWriter, reader: ChunkedExtract, write: Callable[[RawRows], None]
    ) -> Generator[None, None, None]:
        for query in self._ranges(reader):
            raw = writer.raw_rows(reader, query)
            assert raw is not None
            write(RawRows(raw.format, partial(self._until_stopped, raw.blocks())))
            yield

    def _until_stopped(self, items: Iterator[T]) -> Iterator[T]:
        for item in items:
            if self._stopping.is_set():
                raise AdapterError("Another reader has failed.")
            yield item
