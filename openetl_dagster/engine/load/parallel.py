"""Reads one table's ranges over several connections, all as of one snapshot, into one stage."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any, TypeVar

from openetl_dagster.core.query import Query, RawRows
from openetl_dagster.core.source import Source
from openetl_dagster.core.target import Stage
from openetl_dagster.engine.transform.feed import Feed
from openetl_dagster.runtime.threads import interleave
from openetl_dagster.types.batches import Batches
from openetl_dagster.types.errors import AdapterError

T = TypeVar("T")
# More ranges than readers, so that a reader with a sparse one takes another.
_RANGES_A_READER = 4
_FEWEST_ROWS = 1000


class ParallelRead:
    def __init__(self, source: Source[Any], query: Query, readers: int, expected: int) -> None:
        self._source, self._query = source, query
        rows = max(expected // (readers * _RANGES_A_READER), _FEWEST_ROWS)
        is_plain = expected > rows and not query.sort and query.limit is None
        self._left = deque(replace(query, part=part) for part in (source.split(query, rows) if is_plain else ()))
        self.readers = min(readers, len(self._left))
        # Ranges that a twin does not see as the snapshot does.
        self._changed: list[Query] = []
        self._stopping = threading.Event()

    def stage(self, feed: Feed, staging: Stage) -> None:
        with ExitStack() as stack:
            twins = [stack.enter_context(closing(self._source.twin())) for _ in range(self.readers)]
            raw = self._source.read_raw(self._query) if feed.may_pass_through() else None
            if raw and staging.takes_raw_in_parallel(raw):
                feed.passthrough = True
                with staging.writers(self.readers) as writers:
                    lanes = [self._copy(feed, twin, write) for twin, write in zip(twins, writers, strict=True)]
                    deque(interleave(lanes, self._stopping.set), 0)
            else:
                with closing(interleave([self._read(twin) for twin in twins], self._stopping.set)) as batches:
                    feed.stage_batches(batches, staging)
        for query in self._changed:
            feed.stage(query, staging)

    def _ranges(self, twin: Source[Any]) -> Iterator[Query]:
        while True:
            try:
                query = self._left.popleft()
            except IndexError:
                return
            if twin.sees(query):
                yield query
            else:
                self._changed.append(query)

    def _read(self, twin: Source[Any]) -> Batches:
        for query in self._ranges(twin):
            yield from twin.read(query)

    def _copy(self, feed: Feed, twin: Source[Any], write: Callable[[RawRows], None]) -> Generator[None, None, None]:
        for query in self._ranges(twin):
            raw = twin.read_raw(query)
            assert raw is not None
            write(feed.counted(RawRows(raw.format, lambda: self._until_stopped(raw.blocks()))))  # noqa: B023
            yield

    def _until_stopped(self, items: Iterator[T]) -> Iterator[T]:
        for item in items:
            if self._stopping.is_set():
                raise AdapterError("Another reader has failed.")
            yield item
