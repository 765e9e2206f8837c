"""Moves the rows of a query through the steps into a stage, and counts them."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from openetl_dagster.core.plan import Plan
from openetl_dagster.core.query import Query, RawRows
from openetl_dagster.core.source import Source
from openetl_dagster.core.target import Stage
from openetl_dagster.engine.transform.chain import Chain
from openetl_dagster.engine.transform.policy import TARGET
from openetl_dagster.engine.transform.row_keys import name_key
from openetl_dagster.runtime.events import Events
from openetl_dagster.runtime.metrics import Metrics
from openetl_dagster.runtime.user_code.functions import to_rows
from openetl_dagster.sql.duckdb.filtering import read
from openetl_dagster.types.bad_rows import BadBatchError
from openetl_dagster.types.batches import Batches, skipping
from openetl_dagster.types.errors import AdapterError, BadValueError


class Feed:
    def __init__(self, plan: Plan, source: Source[Any], chain: Chain, metrics: Metrics, events: Events) -> None:
        self._plan, self._source, self.chain, self.metrics, self._events = plan, source, chain, metrics, events
        self.expected: int | None = None
        self.passthrough = False
        # Now, since a bad row may turn up in another thread while the source is being read.
        self._source_key = source.describe(plan.source.table).primary_key if chain.schemas[0].names else ()
        self._turn = threading.Lock()
        # Columns that must not be NULL.
        self.required: tuple[str, ...] = ()
        # Each sees the batches that are read, and those that are staged.
        self.before: Callable[[pa.RecordBatch], object] | None = None
        self.after: Callable[[pa.RecordBatch], object] | None = None
        self._onload, self._on_chunk = (
            plan.code(f) for f in (plan.pipeline.hooks.onload, plan.pipeline.streaming.on_chunk)
        )
        chain.policy.name_key = self._name_key

    def read(self, query: Query) -> Batches:
        offset = self._plan.source.connector.pagination.page_offset_key
        query = replace(query, limit=query.limit + offset) if query.limit is not None else query
        pushdown = self._plan.source.adapter.capabilities.pushdown and not self._source.is_spooled
        return skipping(read(self._source, query, pushdown=pushdown), offset)

    def deleted(self, query: Query) -> Batches:
        return self._source.deleted(query)

    def extract(self, query: Query) -> Batches:
        with closing(self.read(query)) as batches:
            yield from self._extracted(batches)

    def output(self, query: Query) -> Batches:
        with closing(self.chain.spooled() if self.chain.spool else self.extract(query)) as batches:
            yield from self._transformed(batches)

    def stage(self, query: Query, staging: Stage) -> None:
        raw = self._source.read_raw(query) if self.may_pass_through() else None
        self.passthrough = bool(raw and staging.write_raw(self.counted(raw)))
        if not self.passthrough:
            with self._naming_bad_rows(), closing(self.output(query)) as batches:
                staging.write(batches)

    def counted(self, raw: RawRows) -> RawRows:
        return RawRows(raw.format, lambda: self._counted_blocks(raw))

    def stage_batches(self, batches: Iterable[pa.RecordBatch], staging: Stage) -> None:
        with self._naming_bad_rows():
            staging.write(self._transformed(self._extracted(batches)))

    def resumed(self, rows: int) -> None:
        self.metrics.resumed_count = rows
        self._events.info(f"Resuming: {rows:,} rows are staged already.")

    def may_pass_through(self) -> bool:
        pipeline = self._plan.pipeline
        looked_at = self.chain.steps or self.required or self.after or self._onload or self.chain.policy.is_lenient
        return pipeline.streaming.passthrough and not looked_at and not pipeline.source.pagination.page_offset_key

    @contextmanager
    def _naming_bad_rows(self) -> Iterator[None]:
        try:
            yield
        except BadBatchError as error:
            if not ((row := error.first_row()) and (key := self._name_key(len(self.chain.steps), row))):
                raise
            raise AdapterError(f"{error.message} {key}", error.code, context=error.context) from None

    def _name_key(self, stage: int, row: pa.RecordBatch) -> str:
        upsert = self._plan.target.connector.upsert
        return name_key(self.chain, stage, row, upsert.keys if upsert else (), self._source_key)

    def _extracted(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            self._count(batch.num_rows, batch.nbytes)
            if self.before:
                self.before(batch)
            yield batch

    def _transformed(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in self.chain.apply(batches):
            if self.chain.steps:
                self._events.emit("transform", f"Transformed {batch.num_rows:,} rows.", batch.num_rows)
            for key in self.required:
                if batch.column(key).null_count:
                    error = BadValueError(key, "is a key and holds a NULL.")
                    self.chain.policy.refuse(len(self.chain.steps), TARGET, batch.filter(batch[key].is_null()), error)
                    batch = batch.filter(pc.is_valid(batch[key]))
            if self.after:
                self.after(batch)
            if self._onload and batch.num_rows:
                self._onload(to_rows(batch))
            yield batch
            self._handed_over(batch.num_rows)

    def _counted_blocks(self, raw: RawRows) -> Iterator[tuple[bytes | bytearray, int]]:
        for block, rows in raw.blocks():
            with self._turn:
                self._count(rows, len(block))
            yield block, rows
            with self._turn:
                self._handed_over(rows)

    def _count(self, rows: int, size: int) -> None:
        self.metrics.extracted_count += rows
        self.metrics.bytes_processed += size
        self._events.progress(self.metrics.resumed_count + self.metrics.extracted_count, self.expected)
        self._events.emit("extract", f"Read {rows:,} rows.", rows)

    def _handed_over(self, rows: int) -> None:
        self.metrics.transformed_count += rows
        self._events.emit("load", f"Staged {rows:,} rows.", rows)
        if self._on_chunk:
            self._on_chunk({"rows": rows, **self.metrics.to_json()})
