"""One load, once source and target are open and the rows are chosen: steps, stage, publication."""

from contextlib import closing
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from typing import Any

from openetl_dagster.config.filters import any_of
from openetl_dagster.core.fingerprints import fingerprint
from openetl_dagster.core.plan import Plan
from openetl_dagster.core.query import ORIGIN
from openetl_dagster.core.source import Source
from openetl_dagster.core.state import BOOKKEEPING, TableState
from openetl_dagster.core.steps import signature_of
from openetl_dagster.core.target import Load, Outcome, Stage, TableStatus, Target
from openetl_dagster.engine.extract.selection import Request, Selection
from openetl_dagster.engine.load.checkpoints import CheckpointStore
from openetl_dagster.engine.load.deletes import stage_removals
from openetl_dagster.engine.load.key_comparison import compare_keys
from openetl_dagster.engine.load.parallel import ParallelRead
from openetl_dagster.engine.load.planning import plan_load
from openetl_dagster.engine.load.resume import ResumableRead
from openetl_dagster.engine.load.staging import begin, stamped, without_stamps
from openetl_dagster.engine.modes import keeps_old_rows, mask_fingerprints, write_mode
from openetl_dagster.engine.rejects.quarantine import Rejects, file_key
from openetl_dagster.engine.sync.preview import Preview, Sampler, rehearse
from openetl_dagster.engine.transform.chain import Chain, NoRowsError
from openetl_dagster.engine.transform.feed import Feed
from openetl_dagster.engine.transform.policy import TARGET, Policy
from openetl_dagster.runtime.events import Events
from openetl_dagster.runtime.metrics import Metrics
from openetl_dagster.types.columns import decode_schema, encode_schema, find_column, select_fields
from openetl_dagster.types.errors import AdapterError, ErrorCode


@dataclass(frozen=True)
class Result:
    metrics: Metrics
    # None if there has never been anything to load.
    state: TableState | None
    # None if nothing was published.
    outcome: Outcome | None = None
    passthrough: bool = False
    # The times between which every row was read, if the run can say.
    covers: tuple[datetime | None, datetime | None] | None = None
    # For each column of the target, those of the source that went into it.
    lineage: dict[str, list[str]] = field(default_factory=dict)
    preview: Preview | None = None
    # Whether a limit has left new rows for the next sync.
    has_more: bool = False
    # Whether the run read every row that belongs in the target.
    is_whole: bool = False


class StartOverError(Exception):
    """The run has found that its load must be planned again, for this request. Nothing is published yet."""

    def __init__(self, request: Request) -> None:
        super().__init__()
        self.request = request


@dataclass
class Loading:
    plan: Plan
    request: Request
    source: Source[Any]
    target: Target[Any]
    status: TableStatus
    selection: Selection
    policy: Policy
    metrics: Metrics
    events: Events
    load_id: str
    commit_sent: bool = False
    read_at: str = field(default_factory=lambda: now())

    def run(self) -> Result:
        query, previous = self.selection.query, self.status.states.get(self.plan.pipeline.id)
        shape = self.source.snapshot(query)
        schema = select_fields(shape.schema, query.fields)
        if not schema.names:
            return self._nothing_to_load()
        with closing(Chain(self.plan.steps, schema, self.policy, self.plan.pipeline.streaming)) as chain:
            feed, sampler = Feed(self.plan, self.source, chain, self.metrics, self.events), Sampler()
            feed.expected, feed.before = self.source.estimate_rows(query), sampler if self.request.dry_run else None
            # Part of the rows may lack columns, or nested fields, that the others have.
            known = previous if previous and previous.steps == signature_of(self.plan.steps) else None
            earlier = {index: decode_schema(text) for index, text in known.found_columns.items()} if known else {}
            try:
                chain.bind(
                    partial(feed.extract, query), earlier, masks_proven=known is not None and self.selection.is_partial
                )
            except NoRowsError:
                return self._nothing_to_load()
            current = self.source.is_current()
            load = plan_load(
                self.plan, chain, shape.primary_key, self.status, self.request, self.selection, current=current
            )
            if current and self.status.exists and self._reads_newest_versions(chain, load):
                load = replace(load, overrules=True)
            is_own_key = load.unique and len(load.keys) == len(shape.primary_key)
            # A database keeps NULL out of its key. An API only says what its key is.
            unproven = self.plan.source.adapter.capabilities.follows if is_own_key else load.mode == "upsert"
            feed.required = load.keys if unproven and load.mode != "append" else ()
            if self.request.dry_run:
                preview = rehearse(feed, query, sampler, _mode_name(load), self.target.preview(stamped(load)))
                self.metrics.loaded_count = self.metrics.transformed_count
                return Result(self.metrics, previous, preview=preview)
            if self.request.keeps_absent:
                load = replace(load, prunes=False)
            return self._write(feed, self._after_comparing_keys(feed, load))

    def _after_comparing_keys(self, feed: Feed, load: Load) -> Load:
        plan, request, selection = self.plan, self.request, self.selection
        can = plan.target.adapter.capabilities
        is_keyed = self.status.exists and load.table_key and can.keeps_state and not can.sends
        # Under skip_batch, a bad row that was fetched again would take the new rows of every sync with it.
        may_fetch = not request.also and self.policy.name != "skip_batch"
        follows_deletes = load.prunes and selection.loaded_before and may_fetch
        if not (is_keyed and ((request.window and load.scope) or follows_deletes)):
            return load
        # Rows that cannot be read are counted once, by the load itself.
        refuse, self.source.refuse = self.source.refuse, self.source.refuse and (lambda error: None)
        found = compare_keys(feed, self.target, load, selection, pushdown=can.pushdown)
        self.source.refuse = refuse
        if found.wanted:
            if found.missing:
                self.events.info(f"The target lacks {found.missing:,} of the source's older keys, which are read too.")
            raise StartOverError(replace(request, also=any_of(request.also, found.wanted), missing_keys=found.missing))
        saw_only_window = selection.delta and not selection.delta.is_whole and not request.fetch_all
        if found.has_extra and saw_only_window and not plan.pipeline.cdc:
            raise StartOverError(replace(request, fetch_all=True))
        # With nothing to delete, the source's keys need not be sent to the target. Rejects need them to be outdated.
        is_spared = follows_deletes and not (found.has_extra or load.departure_keys or self.policy.is_lenient)
        return replace(load, prunes=False) if is_spared else load

    def _reads_newest_versions(self, chain: Chain, load: Load) -> bool:
        """Whether each key that is read comes with its newest row, which is then right even if its stamp moved back."""
        selection, cursor = self.selection, self.selection.tracking_column
        is_cut = self.request.window or selection.has_more or selection.delta
        if is_cut or self.plan.target.connector.shared or not (cursor and load.version and load.mode == "upsert"):
            return False
        followed = {name: chain.lineage.follow(name) for name in chain.schemas[0].names}
        keys = [name for name, found in followed.items() if found and found[0] in load.keys and not found[1].rewritten]
        return bool(keys) and self.source.shows_present_rows(selection.wanted.table, keys, cursor)

    def _nothing_to_load(self) -> Result:
        """There are no rows, and so no columns. A table that is to be replaced must still be emptied."""
        plan, previous = self.plan, self.status.states.get(self.plan.pipeline.id)
        self.policy.raise_gathered()
        if self.policy.quarantined:
            message = "Every row is bad, so the columns are unknown and none can be stored."
            raise AdapterError(" ".join([message, *self.policy.summary()]), ErrorCode.VALIDATION_FAILED)
        mode = write_mode(plan, has_key=True)
        cdc, delta = plan.pipeline.cdc, self.selection.delta
        is_whole = not (self.selection.is_partial or self.policy.count or (delta and delta.failure))
        ends_all = self.request.window is None and (cdc.include_deletes and is_whole if cdc else keeps_old_rows(plan))
        empties = mode == "replace" or self.request.full_refresh or ends_all
        if self.request.dry_run or not (self.status.exists and empties):
            self.events.warning("There are no rows, so the columns are unknown and nothing was loaded.")
            return Result(self.metrics, previous, preview=Preview(mode) if self.request.dry_run else None)
        with closing(self.target.reader()) as reader:
            shape = reader.describe(plan.target.table)
        schema, key = select_fields(shape.schema, without_stamps(shape.schema.names)), without_stamps(shape.primary_key)
        chain = Chain([], schema, self.policy, plan.pipeline.streaming)
        if previous and (keeps_old_rows(plan) or ends_all):
            key = without_stamps(previous.keys)
        load = plan_load(plan, chain, key, self.status, self.request, self.selection, current=False)
        staging, state = begin(self.target, replace(load, rejects=dict)), self._next_state(chain, load)
        state = state.model_copy(update={"columns": previous.columns if previous else []})
        staging.write([])
        return Result(self.metrics, state, staging.publish(state))

    def _write(self, feed: Feed, load: Load) -> Result:
        chain, selection = feed.chain, self.selection
        rejects = self._rejects(feed, load)
        refuse = partial(self.policy.refuse, len(chain.steps), TARGET) if self.policy.is_lenient else None
        load = replace(load, refuse=refuse, rejects=rejects.final)
        store = CheckpointStore(self.plan, self.target, self.events)
        staging, resumable = self._stage(feed, load, store)
        self.policy.raise_gathered()
        if load.mode == "upsert" and not self.plan.target.connector.shared:
            self.source.refuse = self.source.refuse and (lambda error: None)
            has_rows = self.status.exists and not load.clears
            if has_rows and load.prunes and self._has_unreadable_lines():
                self.events.warning("A line that cannot be read has no key, so this run takes no row for deleted.")
                raise StartOverError(replace(self.request, keeps_absent=True))
            stage_removals(feed, staging, load, selection, rejects, has_rows=has_rows, from_log=self.plan.reads_log)
        state, gone = self._next_state(chain, load), self._gone_columns(load)
        # Its snapshot may hold a lock that the target is about to need.
        self.source.close()
        self.commit_sent = True
        outcome = staging.publish(state)
        outcome = replace(outcome, changes=tuple(dict.fromkeys((*outcome.changes, *gone))))
        if load.newest is not None:
            # The committed state counts every staged row, since only now is it known how many were left out.
            state = state.model_copy(update={"appended": load.newest + outcome.loaded})
            self.target.save_states(load.table, {**self.status.states, state.pipeline: state})
        if resumable:
            store.hint(None)
        self.metrics.loaded_count, self.metrics.deleted_count = outcome.loaded, outcome.deleted
        return Result(
            self.metrics,
            state,
            outcome,
            feed.passthrough,
            selection.covers,
            chain.lineage.source_columns(),
            has_more=selection.has_more,
            is_whole=not selection.is_partial and not selection.has_more and selection.wanted.limit is None,
        )

    def _has_unreadable_lines(self) -> bool:
        is_files = self.plan.source.adapter.capabilities.own_cursor and not self.plan.follows
        return is_files and any(bad.rows is None for bad in self.policy.left_out())

    def _gone_columns(self, load: Load) -> list[str]:
        if (previous := self.status.states.get(load.pipeline)) is None:
            return []
        before, names = previous.columns, load.schema.names
        if not before and previous.created and not previous.shared:
            before = [column.name for column in self.status.columns() if not column.name.startswith(BOOKKEEPING)]
            names = [self.target.column_name(name) for name in names]
        return [f'column "{name}" is gone' for name in before if not find_column(names, name)]

    def _rejects(self, feed: Feed, load: Load) -> Rejects:
        keys = load.departure_keys or load.keys or ((ORIGIN,) if ORIGIN in load.schema.names else ())
        # A run that reads every row finds again all that is still bad.
        is_plain_append = load.mode == "append" and not load.clears and not self.plan.pipeline.cdc
        adds = (load.only_adds or is_plain_append) and not self.plan.target.adapter.capabilities.sends
        start_over = self.request.full_refresh or not self.status.exists or not (self.selection.is_partial or adds)
        stored = self.target.rejects(load.table, load.pipeline)
        rejects = Rejects(stored, feed.chain, keys, start_over=start_over)
        rejects.outdate({str(file_key(name)) for name in self.selection.origins})
        if rejects.is_watching:
            feed.after = lambda batch: rejects.outdate(rejects.among(batch))
        return rejects

    def _stage(self, feed: Feed, load: Load, store: CheckpointStore) -> tuple[Stage, bool]:
        query, settings = self.selection.query, self.plan.pipeline.checkpoint
        is_long = settings.enabled and (feed.expected or 0) > settings.every
        streams = not (feed.chain.spool or feed.after or self.plan.source.connector.pagination.page_offset_key)
        if streams and (readers := self.plan.pipeline.streaming.readers) > 1:
            parallel = ParallelRead(self.source, query, readers, feed.expected or 0)
            if parallel.readers > 1:
                self.events.info(f"Reading over {parallel.readers} connections.")
                parallel.stage(feed, staging := begin(self.target, replace(load, parallel=True)))
                return staging, False
        if is_long and streams and (parts := ResumableRead(self.source, query, settings.every)).is_possible:
            staging = begin(self.target, replace(load, resumable=True))
            settings_used = [self.plan.source.config.checkpoint_settings(), signature_of(self.plan.steps), load.keys]
            parts.stage(
                feed, staging, store, fingerprint(settings_used, repr(query), encode_schema(feed.chain.schemas[0]))
            )
            return staging, True
        staging = begin(self.target, load)
        feed.stage(query, staging)
        return staging, False

    def _next_state(self, chain: Chain, load: Load) -> TableState:
        previous, progress = self.status.states.get(load.pipeline), self.selection.progress
        if progress and load.mode == "append" and not progress.identity:
            progress = progress.model_copy(update={"identity": load.schema.names})
        steps, cursor = signature_of(self.plan.steps), chain.lineage.follow(self.selection.tracking_column or "")
        window = self.request.window
        is_sync = window is None or progress is None
        return TableState(
            pipeline=load.pipeline,
            created=self.status.owned,
            shared=self.plan.target.connector.shared,
            mode=_mode_name(load),
            soft_delete=load.soft_delete,
            keys=list(load.table_key),
            read_at=self.read_at if is_sync else previous and previous.read_at,
            window=window and (window.start and window.start.isoformat(), window.end.isoformat()),
            source_key=list(load.keys) if load.mode == "append" else [],
            partition_column=load.layout and load.layout.column,
            version_column=cursor[0] if cursor else None,
            multiplies=any(step.multiplies for step in chain.steps)
            or bool(previous and previous.multiplies and previous.steps == steps),
            load_id=self.load_id,
            synced_at=now() if is_sync else previous and previous.synced_at,
            columns=load.schema.names,
            appended=(load.newest or 0) + self.metrics.resumed_count + self.metrics.transformed_count
            if load.only_adds or load.newest is not None
            else None,
            progress=progress,
            steps=steps,
            masks=mask_fingerprints(self.plan),
            masks_all_spellings=True,
            found_columns={index: encode_schema(schema) for index, schema in chain.found.items()},
        )


def _mode_name(load: Load) -> str:
    return "history" if load.history else load.mode


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
