"""One comparison: the rows that a load of everything would give, against those that the target holds."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from datetime import datetime
from typing import Any, Literal

import orjson
import pyarrow as pa

from openetl_dagster.config.filters import Condition, Filter, all_of, conditions, rename_fields
from openetl_dagster.core.adapter import Connection
from openetl_dagster.core.log import LogSource, consumer_of
from openetl_dagster.core.partitions import Partitioning, Window
from openetl_dagster.core.plan import Plan
from openetl_dagster.core.query import ORIGIN, Query
from openetl_dagster.core.source import Ask, Delta, Source, TableSchema
from openetl_dagster.core.steps import StepSpec, signature_of
from openetl_dagster.core.target import Load, Target
from openetl_dagster.engine.extract.selection import Request, Selection, appends, starting_progress, wanted_query
from openetl_dagster.engine.load.planning import plan_load
from openetl_dagster.engine.load.staging import without_stamps
from openetl_dagster.engine.modes import check_masks, check_writers, columns_kept_as_text, with_default_mode
from openetl_dagster.engine.rejects.quarantine import Reject, unpack
from openetl_dagster.engine.transform.chain import Chain, NoRowsError
from openetl_dagster.engine.transform.feed import Feed
from openetl_dagster.engine.transform.policy import SOURCE, TARGET, Policy
from openetl_dagster.engine.verify.checksums import Excuse, RowChecksums
from openetl_dagster.engine.verify.pending import Pending
from openetl_dagster.engine.verify.report import Report
from openetl_dagster.runtime.disk.spool import Spool
from openetl_dagster.runtime.events import Events
from openetl_dagster.runtime.metrics import Metrics
from openetl_dagster.runtime.observer import Observer
from openetl_dagster.sql.duckdb.filtering import read
from openetl_dagster.types.columns import decode_schema, find_column, require_column, select_fields
from openetl_dagster.types.comparable import Form
from openetl_dagster.types.errors import AdapterError, ErrorCode

# A check comes straight after a run.
Purpose = Literal["compare", "check", "repair"]


class Comparison:
    """After `run`, a repair finds here the load, the tally and the expected rows."""

    load: Load
    tally: RowChecksums

    def __init__(
        self, plan: Plan, source: Connection[Any], target: Target[Any], observer: Observer, purpose: Purpose
    ) -> None:
        self.target, self._connection, self._observer, self._purpose = target, source, observer, purpose
        self.status = target.status(plan.target.table)
        self.state = self.status.states.get(plan.pipeline.id)
        self.plan = _without_hooks(with_default_mode(plan, self.status))
        check_writers(plan, self.status)
        check_masks(plan, self.status)
        self.policy = _policy(plan)
        # What reads must be closed before a repair writes.
        self._readers, self._resources = ExitStack(), ExitStack()
        self.expected = self._resources.enter_context(closing(Spool()))

    def close(self) -> None:
        self._readers.close()
        self._resources.close()

    def run(self) -> Report:
        with self._readers:
            source = self._open_source()
            reader = self._readers.enter_context(closing(self.target.reader()))
            if (selection := self._select(source)) is None:
                return Report()
            feed, selection = self._bind(source, reader, selection)
            load, given = self.load, selection.query
            stored = self._stored_columns(reader)
            live = Condition(field=load.end_column, operator="IS NULL") if load.end_column in stored else None
            held, equal = all_of(live, load.scope if selection.range else None), 0
            is_plain = not feed.chain.steps and given.limit is None and not self._skips_rows and given.fields
            if is_plain and (sums := self.target.compare_checksums(load, source, given, held)):
                if sums.suspects is None:
                    return Report(counts=Counter(equal=sums.equal))
                given = replace(given, filter=all_of(given.filter, sums.suspects))
                held, equal = all_of(held, sums.suspects), sums.equal
            self.tally = self._resources.enter_context(closing(self._new_tally(stored)))
            if given.fields:
                self._read_source(feed, given)
            self._read_target(reader, stored, held)
            report = self._judge(source, feed.chain, selection)
        report.counts["equal"] += equal
        return report

    @property
    def _skips_rows(self) -> bool:
        return bool(self.plan.source.connector.pagination.page_offset_key)

    @property
    def _is_inbox(self) -> bool:
        """Its files may be moved away once they are loaded."""
        cdc = self.plan.pipeline.cdc
        return bool(cdc and self.plan.source.adapter.capabilities.own_cursor and not cdc.include_deletes)

    def _is_partial(self, selection: Selection) -> bool:
        """Whether the source may hold rows that it has not given."""
        delta, cdc = selection.delta, self.plan.pipeline.cdc
        starts_late = cdc and cdc.last_sync is not None
        is_cut = delta and (delta.has_more or delta.range or starts_late or not delta.is_whole)
        return bool(is_cut or selection.wanted.limit is not None or self._skips_rows)

    def _open_source(self) -> Source[Any]:
        source = self._readers.enter_context(closing(self.plan.source.adapter.open_source(self._connection)))
        if isinstance(source, LogSource) and self.plan.reads_log:
            source.consumer = consumer_of(self.plan, self.target.connection, self.state, self._observer)
        source.keep_text(columns_kept_as_text(self.plan, self.status, Request()))
        if self.policy.is_lenient:
            source.refuse = lambda error: self.policy.refuse(0, SOURCE, None, error)
        return source

    def _select(self, source: Source[Any]) -> Selection | None:
        """All rows, with the progress that the next sync would start from."""
        plan, cdc, table = self.plan, self.plan.pipeline.cdc, self.plan.source.table
        can = plan.source.adapter.capabilities
        try:
            source.find(table)
        except AdapterError as error:
            if not (self._is_inbox and error.code == ErrorCode.NOT_FOUND):
                raise
            self._observer.info(f"{plan.source.place} has no files left to compare with.")
            return None
        has_columns = cdc and not (plan.follows or can.own_cursor or can.schemaless)
        described = source.describe(table).schema if has_columns else None
        # Rows that the target has lost are missing, although the next sync would bring them again.
        status = replace(self.status, lacks_rows=False)
        progress = starting_progress(plan, source, status, Request(), Observer(), described)
        window, delta = self._window(), Delta(prunes=True) if plan.reads_log else None
        if can.follows:
            known = decode_schema(progress.columns) if progress.columns else None
            if (delta := source.follow(Ask(table, None, known, window, dry_run=True))).failure:
                raise delta.failure
        elif cdc and can.own_cursor:
            source.narrow(None, with_origin=appends(plan))
        schema = source.describe(table).schema
        if not schema.names:
            return Selection(Query(table, ()), progress=progress, delta=delta)
        wanted, layout = wanted_query(plan, schema), Partitioning.of(plan.pipeline, schema)
        column = (delta.version if delta else cdc.tracking_column) if cdc else None
        return Selection(
            replace(wanted, limit=None) if cdc else wanted,
            range=layout.filter(window, schema) if layout and window else None,
            progress=progress,
            tracking_column=require_column(schema.names, column, "cdc.tracking_column") if column else None,
            partition_column=layout.column if layout else None,
            delta=delta,
        )

    def _window(self) -> Window | None:
        """A run of some partitions answers only for those."""
        if not (self._purpose == "check" and self.state and self.state.window and self.plan.pipeline.partitions):
            return None
        start, end = self.state.window
        return Window(datetime.fromisoformat(start) if start else None, datetime.fromisoformat(end))

    def _bind(self, source: Source[Any], reader: Source[Any], selection: Selection) -> tuple[Feed, Selection]:
        plan, state, query = self.plan, self.state, selection.query
        shape = source.snapshot(query)
        known = state if state and state.steps == signature_of(plan.steps) else None
        earlier = {index: decode_schema(text) for index, text in known.found_columns.items()} if known else {}
        feed = self._feed(source, plan.steps, select_fields(shape.schema, query.fields))
        try:
            if not query.fields:
                raise NoRowsError
            feed.chain.bind(lambda: feed.extract(query), earlier, masks_proven=known is not None)
        except NoRowsError:
            # With no rows there are no columns, so the target's own stand in.
            own = reader.describe(plan.target.table)
            key = without_stamps(state.keys if state else own.primary_key)
            shape = TableSchema(select_fields(own.schema, without_stamps(own.schema.names)), key)
            feed = self._feed(source, (), shape.schema)
            selection = Selection(Query(query.table, ()), progress=selection.progress, delta=selection.delta)
        # Comparing harms no table, whoever made it.
        status = self.status if state else replace(self.status, exists=False)
        request = Request(self._window() if selection.range else None)
        load = plan_load(plan, feed.chain, shape.primary_key, status, request, selection, current=False)
        self.load = replace(
            load, owned=self.status.owned, may_delete=self.status.owned or bool(plan.target.connector.mode)
        )
        feed.required = load.keys if load.mode == "upsert" and not load.unique else ()
        return feed, selection

    def _feed(self, source: Source[Any], steps: Sequence[StepSpec], schema: pa.Schema) -> Feed:
        chain = self._readers.enter_context(closing(Chain(steps, schema, self.policy, self.plan.pipeline.streaming)))
        return Feed(self.plan, source, chain, Metrics(), Events(self._observer, None, self.plan.label))

    def _stored_columns(self, reader: Source[Any]) -> dict[str, pa.Field]:
        """By the name that each has in the load."""
        table = self.plan.target.table
        held = reader.describe(table).schema.names
        wanted = filter(None, (*self.load.schema.names, self.load.end_column))
        names = {name: found for name in wanted if (found := find_column(held, self.target.column_name(name)))}
        schema = reader.snapshot(Query(table, tuple(dict.fromkeys(names.values())))).schema
        return {name: schema.field(found) for name, found in names.items()}

    def _new_tally(self, stored: dict[str, pa.Field]) -> RowChecksums:
        load, progress = self.load, self.state and self.state.progress
        forms = {field.name: Form.of(field, stored.get(field.name)) for field in load.schema}
        if not load.table_key:
            # A column that was added later is NULL in the rows that were appended before it.
            first = progress.identity if progress and load.identity else None
            return RowChecksums(
                forms, (), (), [name for name in forms if name != ORIGIN and name in (first or forms)], None
            )
        compared = [] if load.on_conflict == "ignore" else load.tracked_columns
        return RowChecksums(forms, load.keys, load.departure_keys or load.keys, compared, load.version)

    def _read_source(self, feed: Feed, query: Query) -> None:
        with closing(feed.output(query)) as batches:
            for batch in batches:
                self.tally.add("expected", batch)
                if self._purpose == "repair":
                    self.expected.add(batch)
        self.policy.raise_gathered()

    def _read_target(self, reader: Source[Any], stored: dict[str, pa.Field], filter_: Filter | None) -> None:
        table, names = self.plan.target.table, {name: field.name for name, field in stored.items()}
        spelled = {one.field: names.get(one.field, one.field) for one in conditions(filter_)}
        fields = tuple(dict.fromkeys(names.values())) or tuple(reader.describe(table).schema.names[:1])
        query = Query(table, fields, filter_ and rename_fields(filter_, spelled))
        columns = self.load.schema.names
        with closing(read(reader, query, pushdown=self.plan.target.adapter.capabilities.pushdown)) as batches:
            for batch in batches if fields else ():
                arrays = [batch[names[name]] if name in names else pa.nulls(len(batch)) for name in columns]
                self.tally.add("actual", pa.record_batch(arrays, columns))

    def _judge(self, source: Source[Any], chain: Chain, selection: Selection) -> Report:
        plan, load, cdc = self.plan, self.load, self.plan.pipeline.cdc
        sizes = [None if one.rows is None else len(one.rows) for one in self.policy.left_out()]
        all_pending, unreadable = False, None in sizes
        left_out = sum(1 if size is None else size for size in sizes)
        if self.tally.match(repeats=not load.unique and load.version is not None):
            for one in self.policy.left_out():
                if one.rows is not None:
                    self.tally.excuse(Excuse.REJECTED, chain.project(one.rows, self.tally.origin, one.stage))
            self._excuse_refused_rows()
            if cdc and self.state and selection.progress:
                pending = Pending(plan, chain, self.tally, selection.progress)
                if plan.follows or plan.source.adapter.capabilities.own_cursor:
                    all_pending = pending.by_position(self._open_source())
                elif selection.wanted.fields:
                    all_pending = pending.by_cursor(source, self.state.read_at, just_synced=self._purpose == "check")
        collects = plan.target.connector.shared or self._is_inbox
        if collects or unreadable or (not load.clears and (load.mode == "append" or self._is_partial(selection))):
            extra = "kept"
        else:
            extra = "pending" if cdc and cdc.include_deletes and not plan.reads_log and self.state else "extra"
        report = self.tally.judge(extra=extra, all_pending=all_pending, keeps_newer=collects)
        report.counts["rejected"] = max(report.counts["rejected"], left_out)
        return report

    def _excuse_refused_rows(self) -> None:
        """That the target refuses a row shows only in its quarantine."""
        load, origin = self.load, list(self.tally.origin)
        rejects = (Reject.parse(text, "A reject") for text in self.target.rejects(load.table, load.pipeline).values())
        for reject in (one for one in rejects if one.step == TARGET):
            if load.table_key and reject.key and len(values := orjson.loads(f"[{reject.key}]")) == len(origin):
                self.tally.excuse(Excuse.REJECTED, pa.record_batch([[value] for value in values], origin))
            elif reject.data and set(origin) <= set((row := unpack(reject.data)).schema.names):
                self.tally.excuse(Excuse.REJECTED, row)


def _without_hooks(plan: Plan) -> Plan:
    """Those that only watch a load."""
    pipeline = plan.pipeline
    hooks = pipeline.hooks.model_copy(update={"onload": None})
    streaming = pipeline.streaming.model_copy(update={"on_chunk": None})
    return replace(plan, pipeline=pipeline.model_copy(update={"hooks": hooks, "streaming": streaming}))


def _policy(plan: Plan) -> Policy:
    handling = plan.pipeline.error_handling
    # Which rows share a batch with a bad one differs from run to run.
    on_error = "skip_row" if handling.on_error == "skip_batch" else handling.on_error
    is_named = isinstance(on_error, str) and ":" not in on_error
    return Policy(on_error if is_named else plan.code(on_error) or "fail", handling.max_errors)
