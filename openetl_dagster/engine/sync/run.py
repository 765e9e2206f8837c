"""The run loop: connect, lock, read, stage, commit, and try again after an error that may pass."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from typing import Any

from openetl_dagster.core.adapter import Connection
from openetl_dagster.core.log import HasLog, RunScope
from openetl_dagster.core.plan import Plan
from openetl_dagster.core.source import Source
from openetl_dagster.core.target import Target
from openetl_dagster.engine.connections import source_connections
from openetl_dagster.engine.extract.log import position_of, release
from openetl_dagster.engine.extract.requests import is_there
from openetl_dagster.engine.request import StartOverError, SyncRequest
from openetl_dagster.engine.sync.result import Result
from openetl_dagster.engine.sync.table import TableSync
from openetl_dagster.runtime.disk.scratch import remove_abandoned_folders
from openetl_dagster.runtime.locks import lock_files
from openetl_dagster.runtime.observer import Observer
from openetl_dagster.runtime.pool import within_caps
from openetl_dagster.runtime.retry import retrying
from openetl_dagster.types.errors import AdapterError, LoadCalledOffError, invalid_config, unexpected

_MOST_RESTARTS = 5


def step(syncs: Sequence[TableSync], source: Source[Any], target: Target[Any]) -> list[Result]:
    """Moves what is new in these tables, from one snapshot and in one commit where the stores allow that.

    The tables must be locked. It can be called again over the same connections, unless it has raised.
    """
    statuses = target.inspect([sync.table for sync in syncs])
    requests = {sync: request for sync in syncs if (request := sync.start(source, target, statuses[sync.table]))}
    with ExitStack() as stages:
        # The read ends before the commit, since its snapshot may hold a lock that the target needs.
        with ExitStack() as reading:
            extracts = dict(zip(requests, source.extract(list(requests.values()), reading), strict=True))
            writes = {sync: write for sync, one in extracts.items() if (write := sync.stage(one, target, stages))}
        outcomes = target.commit(list(writes.values())) if writes else []
    for sync, outcome in zip(writes, outcomes, strict=True):
        sync.finish(target, outcome)
        extracts[sync].committed()
    return [sync.result for sync in syncs]


class Sync:
    """One run of one table, as the IO manager, `openetl copy` and `ETL` start it."""

    def __init__(
        self,
        plan: Plan,
        source: Connection[Any],
        target: Connection[Any],
        observer: Observer,
        request: SyncRequest,
        scope: RunScope | None = None,
    ) -> None:
        self.plan, self.table = plan, TableSync(plan, request, observer, scope)
        self._events = events = self.table.events
        traces = [events.info if side.connector.debug else None for side in (plan.source, plan.target)]
        self._source = replace(source, written_files=tuple(plan.target.local_files), observer=events, trace=traces[0])
        self._target = replace(target, read_only=request.dry_run, trace=traces[1])

    def run(self) -> Result:
        started, plan = time.monotonic(), self.plan
        remove_abandoned_folders()
        self._events.emit("start", f"Syncing {plan.source.place} to {plan.target.place}.")
        try:
            result = retrying(plan.pipeline.error_handling, self._events)(self._attempt)
        except LoadCalledOffError:
            self._events.info("onbeforesend called the load off.")
            result = Result(self.table.metrics, None)
        except Exception as raised:
            error = self._explained(raised)
            self._events.emit("error", error.message, error=error.to_json())
            raise error from error.__cause__
        result.metrics.error_count = self.table.policy.count
        result.metrics.duration_ms = round((time.monotonic() - started) * 1000)
        self._report(result)
        return result

    def _attempt(self) -> Result:
        for _ in range(_MOST_RESTARTS):
            try:
                with self._connected() as (source, target), self._freeing_log(source):
                    (result,) = step([self.table], source, target)
            except StartOverError as restart:
                self.table.request = restart.request
                continue
            if result.failure:
                result.failure.context["data"] = "The rows up to the source's last checkpoint were loaded."
                raise result.failure
            return result
        raise AdapterError("Rows kept leaving the window while it was read. Run the backfill again.", retryable=True)

    @contextmanager
    def _connected(self) -> Iterator[tuple[Source[Any], Target[Any]]]:
        plan, request, table = self.plan, self.table.request, self.plan.target.table
        readers = plan.pipeline.streaming.readers or 1
        sessions = 1 if readers == 1 else 1 + readers
        uses = [(self._source, source_connections(plan, sessions)), (self._target, sessions)]
        written = [file for file in plan.target.local_files if file.exists() or not request.dry_run]
        with ExitStack() as stack:
            stack.enter_context(within_caps([*uses, *plan.source.config.other_connections()], self._events))
            stack.enter_context(lock_files([*plan.source.local_files, *written], self._events))
            source = stack.enter_context(closing(plan.source.adapter.open_source(self._source)))
            # Only the target can tell whether an empty drop folder was loaded before.
            was_loaded = all(file.exists() for file in plan.target.local_files) or bool(plan.pipeline.partitions)
            is_there(plan, source, may_be_empty=was_loaded and replace(request, full_refresh=False) == SyncRequest())
            target = stack.enter_context(closing(plan.target.adapter.open_target(self._target)))
            if source.reads(plan.source.table, target.address(table)):
                raise invalid_config(f"{plan.target.place} is also the source. Give the target another name or place.")
            if not request.dry_run:
                # The source is read only under this lock, so that no run publishes older rows after another's newer.
                target.lock([table], self._events)
            yield source, target

    @contextmanager
    def _freeing_log(self, source: Source[Any]) -> Iterator[None]:
        """A server must not keep its log for a table that was never loaded, or that no longer follows the log."""
        sync = self.table
        keeps_log = isinstance(source, HasLog) and source.keeps_log and not sync.request.dry_run
        try:
            yield
        except AdapterError as error:
            if keeps_log and not error.retryable and self.plan.reads_log and sync.consumer and not sync.consumer.last:
                source.close()
                # `test-connection` names a log that stays, and the sync's own error matters more.
                with suppress(AdapterError):
                    release(self.plan, self._source, sync.consumer)
            raise
        if keeps_log and sync.consumer and sync.consumer.last and not position_of(sync.result.state):
            try:
                release(self.plan, self._source, sync.consumer)
            except AdapterError as error:
                self._events.warning(f"The rows are loaded, but the source still keeps their log. {error.message}")

    def _explained(self, raised: Exception) -> AdapterError:
        if isinstance(raised, AdapterError):
            if raised.retryable and self.table.is_committing:
                raised.context["data"] = "The commit may have gone through."
            return raised
        # A library's text may quote a value that is yet to be masked.
        return unexpected(raised, with_text=not self.plan.has_masks)

    def _report(self, result: Result) -> None:
        policy = self.table.policy
        for change in result.outcome.changes if result.outcome else ():
            self._events.warning(f"Schema change in {self.plan.target.place}: {change}.")
        for line in policy.summary() if result.preview is None else ():
            self._events.warning(f"{line} on_error is {policy.name}.")
        if result.outcome and (onupload := self.plan.code(self.plan.pipeline.hooks.onupload)):
            try:
                onupload()
            except AdapterError as error:
                raise AdapterError(f"{error}.", error.code, context={"data": "The rows were loaded."}) from None
        count = result.metrics.loaded_count
        self._events.emit("complete", f"Loaded {count:,} rows.", count, metrics=result.metrics.to_json())
