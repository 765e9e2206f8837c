"""The run loop: one table, from source to target, in one commit, with retries."""

import time
import traceback
import uuid
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any

from openetl_dagster.core.adapter import Connection
from openetl_dagster.core.log import LOG_CONNECTIONS, LogSource, RunScope, abandon, consumer_of, settle
from openetl_dagster.core.plan import Plan
from openetl_dagster.core.source import Source
from openetl_dagster.core.target import TableStatus, Target
from openetl_dagster.engine.extract.progress import follow_rows
from openetl_dagster.engine.extract.selection import Request, refuse_to_drop_missing, select_rows
from openetl_dagster.engine.modes import check_masks, check_writers, columns_kept_as_text, with_default_mode, write_mode
from openetl_dagster.engine.sync.preview import Preview
from openetl_dagster.engine.sync.table import Loading, Result, StartOverError, now
from openetl_dagster.engine.transform.policy import SOURCE, Policy
from openetl_dagster.runtime.connections.pool import SOURCE_CONNECTIONS, within_caps
from openetl_dagster.runtime.disk.scratch import remove_abandoned_folders
from openetl_dagster.runtime.events import Events
from openetl_dagster.runtime.locks import lock_files, wait_for
from openetl_dagster.runtime.metrics import Metrics
from openetl_dagster.runtime.observer import Observer
from openetl_dagster.runtime.retry import retrying
from openetl_dagster.types.errors import AdapterError, ErrorCode, LoadCalledOffError, invalid_config

__all__ = ["Result", "Sync"]

_MOST_RESTARTS = 5


class Sync:
    def __init__(
        self, plan: Plan, source: Connection[Any], target: Connection[Any], observer: Observer, request: Request
    ) -> None:
        self.plan, self.request = plan, request
        self.events = Events(observer, plan.code(plan.pipeline.logging), plan.label)
        self.metrics, self.policy = Metrics(), self._new_policy()
        traces = [self.events.info if side.connector.debug else None for side in (plan.source, plan.target)]
        self._source_connection = replace(source, written_files=tuple(plan.target.local_files), trace=traces[0])
        self._target_connection = replace(target, read_only=request.dry_run, trace=traces[1])
        only_adds = not plan.pipeline.cdc and write_mode(plan, has_key=False) == "append"
        self._load_id = (request.load_id if only_adds else "") or uuid.uuid4().hex
        self._loading: Loading | None = None
        # For the caller to set, if it syncs several tables in one run.
        self.scope: RunScope | None = None
        self._cut_short: AdapterError | None = None
        self._goes_on = False

    def run(self) -> Result:
        started, plan = time.monotonic(), self.plan
        remove_abandoned_folders()
        self.events.emit("start", f"Syncing {plan.source.place} to {plan.target.place}.")
        try:
            result = retrying(plan.pipeline.error_handling, self.events)(self._attempt)
        except LoadCalledOffError:
            self.events.info("onbeforesend called the load off.")
            result = Result(self.metrics, None)
        except Exception as raised:
            error = self._explained(raised)
            self.events.emit("error", error.message, error=error.to_json())
            raise error from error.__cause__
        finally:
            self.metrics.error_count = self.policy.count
            self.metrics.duration_ms = round((time.monotonic() - started) * 1000)
        self._report(result)
        return result

    def _attempt(self) -> Result:
        for _ in range(_MOST_RESTARTS):
            try:
                return self._read_and_load()
            except StartOverError as restart:
                self.request = restart.request
        raise AdapterError("Rows kept leaving the window while it was read. Run the backfill again.", retryable=True)

    def _read_and_load(self) -> Result:
        # Every attempt counts afresh, unless it goes on after rows that the last one committed.
        if not self._goes_on:
            self.metrics, self.policy = Metrics(), self._new_policy()
        self._goes_on = False
        plan, table = self.plan, self.plan.target.table
        files = [
            *plan.source.local_files,
            *(f for f in plan.target.local_files if f.exists() or not self.request.dry_run),
        ]
        with ExitStack() as stack:
            stack.enter_context(within_caps(self._connections(), self.events))
            stack.enter_context(lock_files(files, self.events))
            source = stack.enter_context(closing(plan.source.adapter.open_source(self._source_connection)))
            source.warn = self.events.warning
            if self.policy.is_lenient or self.request.dry_run:
                source.refuse = lambda error: self.policy.refuse(0, SOURCE, None, error)
            missing = self._find(source)
            target = stack.enter_context(closing(plan.target.adapter.open_target(self._target_connection)))
            if source.holds(plan.source.table, target.identity(table)):
                raise invalid_config(f"{plan.target.place} is also the source. Give the target another name or place.")
            if not self.request.dry_run:
                # The source is read only under this lock, so that no run publishes older rows after another's newer.
                wait_for(partial(target.try_lock, table), plan.target.place, self.events)
            status = target.status(table)
            if isinstance(source, LogSource):
                state = status.states.get(plan.pipeline.id)
                source.consumer = consumer_of(plan, self._target_connection, state, self.events, self.scope)
            log = source if isinstance(source, LogSource) and source.keeps_log and not self.request.dry_run else None
            try:
                result = self._sync(source, target, status, missing)
            except AdapterError as error:
                # The server would keep its log for a table that was never loaded.
                if log and not error.retryable:
                    log.close()
                    abandon(plan, self._source_connection, log.consumer)
                raise
            if log:
                log.close()
                settle(plan, self._source_connection, log.consumer, result.state)
        if failure := self._cut_short:
            failure.context["data"] = "The rows up to the source's last checkpoint were loaded."
            self._load_id, self._loading, self._goes_on = uuid.uuid4().hex, None, True
            raise failure
        return result

    def _connections(self) -> list[tuple[Connection[Any], int]]:
        """The most that each side has open at once."""
        readers = self.plan.pipeline.streaming.readers
        sessions = 1 if readers == 1 else 1 + readers
        reading = SOURCE_CONNECTIONS * sessions + LOG_CONNECTIONS * self.plan.reads_log
        others = self.plan.source.config.other_connections()
        return [(self._source_connection, reading), (self._target_connection, sessions), *others]

    def _find(self, source: Source[Any]) -> AdapterError | None:
        """An inbox whose files were all loaded and moved away is no error, if the target shows that."""
        plan = self.plan
        try:
            source.find(plan.source.table)
        except AdapterError as error:
            inbox = (
                plan.pipeline.cdc
                and not plan.pipeline.cdc.include_deletes
                and plan.source.adapter.capabilities.own_cursor
            )
            loaded = all(file.exists() for file in plan.target.local_files) or plan.pipeline.partitions
            is_plain = replace(self.request, full_refresh=False) == Request()
            if not (inbox and loaded and error.code == ErrorCode.NOT_FOUND and is_plain):
                raise
            return error
        return None

    def _sync(
        self, source: Source[Any], target: Target[Any], status: TableStatus, missing: AdapterError | None
    ) -> Result:
        plan, request = self.plan, self.request
        plan = with_default_mode(plan, status)
        previous = status.states.get(plan.pipeline.id)
        if previous and previous.load_id == self._load_id:
            # The commit went through, and only its answer was lost.
            if self._loading:
                self.metrics, self.policy = self._loading.metrics, self._loading.policy
            self.metrics.loaded_count = self.metrics.transformed_count
            return Result(self.metrics, previous)
        check_writers(plan, status)
        if not request.full_refresh or plan.target.connector.shared:
            check_masks(plan, status)
        position = previous.progress.position if previous and previous.progress else None
        if missing and position and request.full_refresh:
            refuse_to_drop_missing(plan, source.count_missing(position))
        if missing and (request.full_refresh or not position):
            raise missing
        source.keep_text(columns_kept_as_text(plan, status, request))
        choose = follow_rows if plan.follows else select_rows
        selection = None if missing else choose(plan, source, status, request, self.events)
        self._cut_short = selection.delta.failure if selection and selection.delta else None
        if selection is None or selection.is_quiet:
            assert previous is not None
            if request.dry_run:
                return Result(self.metrics, previous, preview=Preview(previous.mode))
            progress = selection.progress if selection else previous.progress
            state = previous.model_copy(update={"synced_at": now(), "progress": progress})
            target.save_states(plan.target.table, {**status.states, state.pipeline: state})
            return Result(self.metrics, state)
        self._loading = Loading(
            plan, request, source, target, status, selection, self.policy, self.metrics, self.events, self._load_id
        )
        return self._loading.run()

    def _new_policy(self) -> Policy:
        handling = self.plan.pipeline.error_handling
        named = isinstance(handling.on_error, str) and ":" not in handling.on_error
        on_error = handling.on_error if named else self.plan.code(handling.on_error)
        assert on_error is not None
        # Bad rows that earlier syncs left out are read again, and must not add up to the limit over time.
        return Policy(on_error, handling.max_errors + self.request.missing_keys, gather=self.request.dry_run)

    def _explained(self, raised: Exception) -> AdapterError:
        if isinstance(raised, AdapterError):
            if raised.retryable and self._loading and self._loading.commit_sent:
                raised.context["data"] = "The commit may have gone through."
            return raised
        # A library's text may quote a value that is yet to be masked.
        text = "" if self.plan.has_masks else f": {raised}"
        place = "".join(traceback.format_tb(raised.__traceback__))
        return AdapterError(
            f"Unexpected {type(raised).__name__}{text}. --debug shows where.", context={"traceback": place}
        )

    def _report(self, result: Result) -> None:
        for change in result.outcome.changes if result.outcome else ():
            self.events.warning(f"Schema change in {self.plan.target.place}: {change}.")
        for line in self.policy.summary() if result.preview is None else ():
            self.events.warning(f"{line} on_error is {self.policy.name}.")
        if result.outcome and (onupload := self.plan.code(self.plan.pipeline.hooks.onupload)):
            try:
                onupload()
            except AdapterError as error:
                raise AdapterError(f"{error}.", error.code, context={"data": "The rows were loaded."}) from None
        count = self.metrics.loaded_count
        self.events.emit("complete", f"Loaded {count:,} rows.", count, metrics=self.metrics.to_json())
