"""The run loop: one table, from source to target, in one commit."""

import time
import uuid
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

from openetl_dagster.config.filters import all_of, complement
from openetl_dagster.core.adapter import Connection
from openetl_dagster.core.checkpoints import CheckpointStore
from openetl_dagster.core.errors import AdapterError, invalid_config
from openetl_dagster.core.feed import Feed
from openetl_dagster.core.locks import lock_files, wait_for
from openetl_dagster.core.metrics import Metrics, Observer
from openetl_dagster.core.modes import check_writers, plan_load
from openetl_dagster.core.plan import Plan
from openetl_dagster.core.resume import ResumableRead
from openetl_dagster.core.retry import retrying
from openetl_dagster.core.selection import Request, Selection, fingerprint, select_rows
from openetl_dagster.core.source import Shape, Source
from openetl_dagster.core.state import TableState
from openetl_dagster.core.target import Load, Outcome, Staging, TableStatus, Target
from openetl_dagster.core.types import select_fields


@dataclass(frozen=True)
class Result:
    metrics: Metrics
    state: TableState
    # None if there was nothing new to load.
    outcome: Outcome | None = None
    passthrough: bool = False
    # The times between which every row was read, if the run can say.
    covers: tuple[datetime | None, datetime | None] | None = None


class Sync:
    def __init__(
        self, plan: Plan, source: Connection[Any], target: Connection[Any], observer: Observer, request: Request
    ) -> None:
        self.plan, self.observer, self.request = plan, observer, request
        self.metrics = Metrics()
        self._source_connection = replace(source, written_files=tuple(plan.target.local_files))
        self._target_connection = target
        self._load_id = uuid.uuid4().hex
        self._commit_sent = False

    def run(self) -> Result:
        started = time.monotonic()
        try:
            return retrying(self.plan.pipeline.error_handling, self.observer)(self._attempt)
        except AdapterError as error:
            if error.retryable and self._commit_sent:
                error.context["in_doubt"] = True
            raise
        finally:
            self.metrics.duration_ms = round((time.monotonic() - started) * 1000)

    def _attempt(self) -> Result:
        plan, table = self.plan, self.plan.target.table
        with ExitStack() as stack:
            stack.enter_context(lock_files([*plan.source.local_files, *plan.target.local_files], self.observer))
            source = stack.enter_context(closing(plan.source.adapter.open_source(self._source_connection)))
            source.warn = self.observer.warning
            source.find(plan.source.table)
            target = stack.enter_context(closing(plan.target.adapter.open_target(self._target_connection)))
            if source.holds(plan.source.table, target.identity(table)):
                raise invalid_config(f"{plan.target.place} is also the source. Give the target another name or place.")
            # The source is read only under this lock, so that no run publishes older rows after another's newer ones.
            wait_for(lambda: target.try_lock(table), plan.target.place, self.observer)
            status = target.status(table)
            check_writers(plan, status)
            previous = status.states.get(plan.pipeline.id)
            if previous and previous.load_id == self._load_id:
                # The commit went through, and only its answer was lost.
                self.metrics.loaded_count = self.metrics.transformed_count
                return Result(self.metrics, previous)
            self.metrics = Metrics()
            selection = select_rows(plan, source, status, self.request, self.observer)
            if selection is None:
                assert previous is not None
                state = previous.model_copy(update={"synced_at": _now()})
                target.save_states(table, {**status.states, state.pipeline: state})
                return Result(self.metrics, state)
            return self._load(source, target, status, selection)

    def _load(self, source: Source[Any], target: Target[Any], status: TableStatus, selection: Selection) -> Result:
        query, settings = selection.query, self.plan.pipeline.checkpoint
        whole = source.snapshot(query)
        shape = Shape(select_fields(whole.schema, query.fields), whole.primary_key)
        load = plan_load(self.plan, shape, status, self.request, selection, current=source.is_current())
        feed = Feed(self.plan, source, self.metrics, self.observer)
        feed.expected = source.estimate_rows(query)
        feed.required = load.keys if load.mode == "upsert" and not load.unique else ()
        store = CheckpointStore(self.plan, target, self.observer)
        is_long = settings.enabled and (feed.expected or 0) > settings.every
        parts = ResumableRead(source, query, settings.every) if is_long else None
        if parts and parts.is_possible:
            staging = target.begin(replace(load, resumable=True))
            what = fingerprint(self.plan.source.config.model_dump(), repr(query), shape.schema.serialize().hex())
            parts.stage(feed, staging, store, what)
        else:
            staging = target.begin(load)
            feed.stage(query, staging)
        self._stage_removals(feed, staging, load, status, selection)

        state = self._next_state(load, status, selection)
        self._commit_sent = True
        outcome = staging.publish(state)
        if parts:
            store.hint(None)
        self.metrics.loaded_count, self.metrics.deleted_count = outcome.loaded, outcome.deleted
        for change in outcome.changes:
            self.observer.warning(f"Schema change: {change}.")
        return Result(self.metrics, state, outcome, feed.passthrough, selection.covers)

    def _stage_removals(
        self, feed: Feed, staging: Staging, load: Load, status: TableStatus, selection: Selection
    ) -> None:
        if load.mode != "upsert" or self.plan.target.connector.shared:
            return
        wanted = replace(selection.wanted, fields=load.keys, sort=(), limit=None)
        has_old_rows = status.exists and not load.clears
        if has_old_rows and load.prunes and self.plan.pipeline.cdc and selection.range:
            with closing(feed.read(wanted)) as keys:
                staging.write_survivors(keys)
        # Rows that no longer match the filters leave the target, and outdate their own older versions.
        if wanted.filter and (has_old_rows or load.version):
            others = replace(
                wanted, fields=load.departure_columns, filter=all_of(complement(wanted.filter), selection.range)
            )
            with closing(feed.read(others)) as keys:
                staging.write_departed(keys)

    def _next_state(self, load: Load, status: TableStatus, selection: Selection) -> TableState:
        previous, progress = status.states.get(load.pipeline), selection.progress
        if progress and load.mode == "append" and not progress.identity:
            progress = progress.model_copy(update={"identity": load.schema.names})
        is_sync = self.request.window is None or progress is None
        return TableState(
            pipeline=load.pipeline,
            created=status.owned,
            shared=self.plan.target.connector.shared,
            mode=load.mode,
            keys=[] if load.mode == "append" else list(load.keys),
            load_id=self._load_id,
            synced_at=_now() if is_sync else previous and previous.synced_at,
            progress=progress,
        )


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
