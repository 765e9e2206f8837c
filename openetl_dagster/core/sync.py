"""The run loop: one table, from source to target, in one commit."""

import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

import pyarrow as pa

from openetl_dagster.config.filters import complement
from openetl_dagster.core.adapter import Connection
from openetl_dagster.core.errors import AdapterError, invalid_config
from openetl_dagster.core.locks import lock_files, wait_for
from openetl_dagster.core.metrics import Metrics, Observer
from openetl_dagster.core.modes import plan_load
from openetl_dagster.core.plan import Plan
from openetl_dagster.core.reading import build_query, read
from openetl_dagster.core.retry import retrying
from openetl_dagster.core.source import Batches, Query, RawRows, Source
from openetl_dagster.core.state import TableState
from openetl_dagster.core.target import Load, Outcome, Staging
from openetl_dagster.core.types import require_column, select_fields


@dataclass(frozen=True)
class Result:
    metrics: Metrics
    outcome: Outcome
    keys: tuple[str, ...]
    mode: str
    passthrough: bool


class Sync:
    def __init__(self, plan: Plan, source: Connection[Any], target: Connection[Any], observer: Observer) -> None:
        self.plan, self.observer = plan, observer
        self.metrics = Metrics()
        self._source_connection = replace(source, written_files=tuple(plan.target.local_files))
        self._target_connection = target
        self._load_id = uuid.uuid4().hex
        self._expected: int | None = None
        # What to report if the commit goes through and its answer is lost.
        self._committed_unseen: Result | None = None

    def run(self) -> Result:
        started = time.monotonic()
        try:
            return retrying(self.plan.pipeline.error_handling, self.observer)(self._attempt)
        except AdapterError as error:
            if error.retryable and self._committed_unseen:
                error.context["in_doubt"] = True
            raise
        finally:
            self.metrics.duration_ms = round((time.monotonic() - started) * 1000)

    def _attempt(self) -> Result:
        plan, table = self.plan, self.plan.target.table
        with ExitStack() as stack:
            stack.enter_context(lock_files([*plan.source.local_files, *plan.target.local_files], self.observer))
            source = stack.enter_context(closing(plan.source.adapter.open_source(self._source_connection)))
            shape = source.describe(plan.source.table)
            query = build_query(plan.source.connector, plan.source.table, shape, plan.pipeline.streaming.chunk_size)
            if kept := plan.target.connector.fields:
                query = replace(query, fields=tuple(require_column(query.fields, n, "target.fields") for n in kept))

            target = stack.enter_context(closing(plan.target.adapter.open_target(self._target_connection)))
            if source.holds(plan.source.table, target.identity(table)):
                raise invalid_config(f"{plan.target.place} is also the source. Give the target another name or place.")
            wait_for(lambda: target.try_lock(table), plan.target.place, self.observer)
            status = target.status(table)
            previous = status.states.get(plan.pipeline.id)
            if self._committed_unseen and previous and previous.load_id == self._load_id:
                return self._committed_unseen

            # Only now, under the lock, so that no run publishes older rows after another's newer ones.
            shape = source.snapshot(query)
            load = plan_load(plan, select_fields(shape.schema, query.fields), shape.primary_key, status)
            staging = target.begin(load)
            passthrough = self._stage(source, query, staging)
            if load.mode == "upsert" and query.filter and status.exists and not plan.target.connector.shared:
                self._stage_departed(source, query, load, staging)
            state = TableState(
                pipeline=plan.pipeline.id,
                created=status.owned,
                shared=plan.target.connector.shared,
                load_id=self._load_id,
                loaded_at=datetime.now(UTC).isoformat(timespec="seconds"),
            )
            self.metrics.loaded_count = self.metrics.transformed_count
            guess = Outcome(self.metrics.loaded_count, 0, None, load.schema)
            self._committed_unseen = Result(self.metrics, guess, load.keys, load.mode, passthrough)
            outcome = staging.publish(state)
        self.metrics.loaded_count, self.metrics.deleted_count = outcome.loaded, outcome.deleted
        for change in outcome.changes:
            self.observer.warning(f"Schema change: {change}.")
        return Result(self.metrics, outcome, load.keys, load.mode, passthrough)

    def _stage(self, source: Source[Any], query: Query, staging: Staging) -> bool:
        self.metrics = Metrics()
        self._expected = source.estimate_rows(query)
        raw = source.read_raw(query) if self.plan.pipeline.streaming.passthrough else None
        if raw and staging.write_raw(RawRows(raw.format, lambda: self._counted_blocks(raw))):
            return True
        with closing(self._read(source, query)) as batches:
            staging.write(self._counted(batches))
        return False

    def _stage_departed(self, source: Source[Any], query: Query, load: Load, staging: Staging) -> None:
        """Rows that no longer match the filters leave the target."""
        assert query.filter is not None
        others = replace(query, fields=load.keys, filter=complement(query.filter), sort=(), limit=None)
        with closing(self._read(source, others)) as keys:
            staging.write_departed(keys)

    def _read(self, source: Source[Any], query: Query) -> Batches:
        return read(source, query, pushdown=self.plan.source.adapter.capabilities.pushdown)

    def _counted(self, batches: Batches) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            self._count(batch.num_rows, batch.nbytes)
            yield batch

    def _counted_blocks(self, raw: RawRows) -> Iterator[tuple[bytes | bytearray, int]]:
        for block, rows in raw.blocks():
            self._count(rows, len(block))
            yield block, rows

    def _count(self, rows: int, size: int) -> None:
        self.metrics.extracted_count += rows
        self.metrics.transformed_count += rows
        self.metrics.bytes_processed += size
        self.observer.progress(self.metrics.extracted_count, self._expected)
