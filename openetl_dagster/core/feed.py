"""Moves the rows of a query into a stage, and counts them."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any

import pyarrow as pa

from openetl_dagster.core.errors import BadValueError
from openetl_dagster.core.metrics import Metrics, Observer
from openetl_dagster.core.plan import Plan
from openetl_dagster.core.reading import read
from openetl_dagster.core.source import Batches, Query, RawRows, Source
from openetl_dagster.core.target import Staging


class Feed:
    def __init__(self, plan: Plan, source: Source[Any], metrics: Metrics, observer: Observer) -> None:
        self._plan, self._source, self.metrics, self._observer = plan, source, metrics, observer
        self.expected: int | None = None
        self.passthrough = False
        self.required: tuple[str, ...] = ()

    def read(self, query: Query) -> Batches:
        return read(self._source, query, pushdown=self._plan.source.adapter.capabilities.pushdown)

    def stage(self, query: Query, staging: Staging) -> None:
        raw = self._source.read_raw(query) if self._plan.pipeline.streaming.passthrough and not self.required else None
        self.passthrough = bool(raw and staging.write_raw(RawRows(raw.format, lambda: self._counted_blocks(raw))))
        if not self.passthrough:
            with closing(self.read(query)) as batches:
                self.stage_batches(batches, staging)

    def stage_batches(self, batches: Iterable[pa.RecordBatch], staging: Staging) -> None:
        staging.write(self._counted(batches))

    def resumed(self, rows: int) -> None:
        self.metrics.resumed_count = rows
        self._observer.info(f"Resuming: {rows:,} rows are staged already.")

    def _counted(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            self._count(batch.num_rows, batch.nbytes)
            for key in self.required:
                if batch.column(key).null_count:
                    raise BadValueError(
                        key, "is an upsert key and holds a NULL. Filter such rows out with IS NOT NULL."
                    )
            yield batch

    def _counted_blocks(self, raw: RawRows) -> Iterator[tuple[bytes | bytearray, int]]:
        for block, rows in raw.blocks():
            self._count(rows, len(block))
            yield block, rows

    def _count(self, rows: int, size: int) -> None:
        self.metrics.extracted_count += rows
        self.metrics.transformed_count += rows
        self.metrics.bytes_processed += size
        self._observer.progress(self.metrics.resumed_count + self.metrics.extracted_count, self.expected)
