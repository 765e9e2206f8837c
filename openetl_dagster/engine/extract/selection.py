"""Which rows one run reads: all, a partition's window, or what has changed since the last sync."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

import pyarrow as pa

from openetl_dagster.adapters.strategies.watermark import next_increment
from openetl_dagster.config.filters import Condition, Filter, all_of, any_of, conditions
from openetl_dagster.config.timing import Cdc
from openetl_dagster.core.cursor import Cursor
from openetl_dagster.core.fingerprints import fingerprint, server_of
from openetl_dagster.core.partitions import Partitioning, Window
from openetl_dagster.core.plan import Plan
from openetl_dagster.core.query import ORIGIN, Query, build_query
from openetl_dagster.core.source import Changes, Delta, Source
from openetl_dagster.core.state import Progress
from openetl_dagster.core.steps import signature_of
from openetl_dagster.core.target import TableStatus
from openetl_dagster.engine.extract import soft_deletes
from openetl_dagster.runtime.observer import Observer
from openetl_dagster.types.columns import family, require_column, select_fields, type_name
from openetl_dagster.types.errors import invalid_config


@dataclass(frozen=True)
class Request:
    """With no window, a run is a sync, and follows the watermark."""

    window: Window | None = None
    full_refresh: bool = False
    dry_run: bool = False
    # The same for a run and its automatic retries, which must not append again what it has committed.
    load_id: str = field(default="", compare=False)
    # Lets a full refresh give up the rows of files that are gone.
    drop_missing: bool = False
    # Given an earlier load's id, whether its run failed. Rows that such a run appended are not appended again.
    has_failed: Callable[[str], bool] = field(default=lambda load_id: False, compare=False)
    # The engine sets the rest when it starts a run over. These rows are read besides those of the run's range.
    also: Filter | None = field(default=None, compare=False)
    # How many of their keys the target lacks.
    missing_keys: int = field(default=0, compare=False)
    # An API is asked for all its rows, and not only for the window's.
    fetch_all: bool = field(default=False, compare=False)
    # No row is deleted for being absent from the source.
    keeps_absent: bool = field(default=False, compare=False)


@dataclass(frozen=True)
class Selection:
    # The pipeline's own query: the rows that belong in the target.
    wanted: Query
    # The part of the source that this run looks at. None means all of it.
    range: Filter | None = None
    # What to remember after the load.
    progress: Progress | None = None
    tracking_column: str | None = None
    # The times between which the run reads every row, if it can say.
    covers: tuple[datetime | None, datetime | None] | None = (None, None)

    # The files, or the like, that it reads, if it leaves others out.
    origins: tuple[str, ...] = ()
    # Whether a limit leaves new rows for the next sync.
    has_more: bool = False
    # In the source's spelling.
    partition_column: str | None = None
    # From a source that fetches its own changes.
    delta: Delta | None = None
    # Whether nothing is new, so that only the progress is saved.
    is_quiet: bool = False
    # The rows below the range, which earlier syncs have loaded.
    loaded_before: Filter | None = None
    # Rows outside the range that are read too.
    also: Filter | None = None

    @property
    def reach(self) -> Filter | None:
        """All that the run reads of the source. None means all of it."""
        return self.range and any_of(self.range, self.also)

    @property
    def is_partial(self) -> bool:
        return self.range is not None or bool(self.origins) or bool(self.delta and not self.delta.is_whole)

    @property
    def query(self) -> Query:
        return replace(self.wanted, filter=all_of(self.wanted.filter, self.reach))


def select_rows(
    plan: Plan, source: Source[Any], status: TableStatus, request: Request, observer: Observer
) -> Selection | None:
    """None if the source knows that nothing is new."""
    cdc, table, capabilities = plan.pipeline.cdc, plan.source.table, plan.source.adapter.capabilities
    by_origin = cdc is not None and capabilities.own_cursor
    # Columns count only where their values can change without the cursor, as when one is added with a default.
    described = source.describe(table).schema if cdc and not by_origin and not capabilities.schemaless else None
    before = starting_progress(plan, source, status, request, observer, described)
    watermark = before.watermark
    if described is not None:
        before = _unless_redefined(before, _definition(plan, source, described), observer)
    elif cdc and not by_origin:
        before = _unless_redefined(before, source.definition(table), observer)
    recalled = capabilities.schemaless and before.position is not None
    if capabilities.schemaless:
        source.recall(table, before.position)
    changes = None
    if cdc and by_origin:
        loaded = (stored_progress(plan, status) or Progress()).position
        if request.full_refresh and loaded and not request.drop_missing:
            refuse_to_drop_missing(plan, source.count_missing(loaded))
        if not (request.full_refresh or cdc.include_deletes):
            source.loaded = loaded
        everything = request.window is not None or cdc.include_deletes
        source.later_rows_win = plan.target.config.overwrites(plan.target.endpoint.id)
        changes = source.narrow(None if everything else before.position, with_origin=appends(plan))
        if not changes.origins and before.position is not None:
            return None
    schema = source.describe(table).schema
    if not schema.names:
        return Selection(Query(table, ()))
    column, layout = cdc.tracking_column if cdc else None, Partitioning.of(plan.pipeline, schema)
    whole = Selection(
        wanted_query(plan, schema),
        progress=before if cdc else None,
        tracking_column=require_column(schema.names, column, "cdc.tracking_column") if column else None,
        partition_column=layout.column if layout else None,
        also=request.also,
    )
    if request.window and layout:
        if by_origin and before.position is None:
            # The position is void, but its list of files still guards the rows of those that are gone.
            whole = replace(whole, progress=before.model_copy(update={"fingerprint": "", "position": source.loaded}))
        selection = replace(whole, range=layout.filter(request.window, schema), covers=None)
    elif cdc is None:
        return whole
    elif changes:
        return _new_origins(whole, changes, before, cdc, schema)
    else:
        selection = _past_watermark(
            whole, source, before, cdc, request, observer, None if before.watermark else watermark
        )
    if recalled:
        source.survey(table, selection.reach)
        surveyed = source.describe(table).schema
        if not request.window and (retyped := _retyped(schema, surveyed)):
            observer.info(f'"{retyped[0]}" has a new type, so all rows are read again.')
            return select_rows(plan, source, replace(status, lacks_rows=True), request, observer)
        selection = replace(selection, wanted=replace(wanted_query(plan, surveyed), limit=selection.wanted.limit))
    if request.window or selection.progress is None:
        return selection
    return replace(selection, progress=selection.progress.model_copy(update={"position": source.surveyed(table)}))


def refuse_to_drop_missing(plan: Plan, count: int) -> None:
    """The target may hold the only copy of the rows of files that were loaded and then moved away."""
    cdc = plan.pipeline.cdc
    # A full refresh deletes nothing from the first two, and the third follows deletes in every sync.
    if plan.target.connector.shared or plan.target.adapter.capabilities.sends or (cdc and cdc.include_deletes):
        return
    if count:
        raise invalid_config(
            f"{count:,} of the files that were loaded into {plan.target.place} {'is' if count == 1 else 'are'} gone "
            f"from {plan.source.place}, and --full-refresh would erase the rows. "
            "Put the files back, or add --drop-missing to give those rows up."
        )


def _definition(plan: Plan, source: Source[Any], schema: pa.Schema) -> dict[str, str]:
    """Without the marks of columns that the pipeline does not look at."""
    query = wanted_query(plan, schema)
    used = {"", *query.fields, *(one.field for one in conditions(query.filter))}
    return {name: mark for name, mark in source.definition(query.table).items() if name in used}


def _unless_redefined(before: Progress, definition: dict[str, str], observer: Observer) -> Progress:
    if any(before.definition.get(name, mark) != mark for name, mark in definition.items()):
        observer.info("The source table was altered in a way that can change values, so all rows are read again.")
        before = before.model_copy(update={"watermark": None, "pending": None})
    return before.model_copy(update={"definition": definition})


def _new_origins(whole: Selection, changes: Changes, before: Progress, cdc: Cdc, schema: pa.Schema) -> Selection:
    is_partial = before.position is not None and not cdc.include_deletes
    named = is_partial and ORIGIN in schema.names
    return replace(
        whole,
        range=Condition(field=ORIGIN, operator="IN", value=changes.origins) if named else None,
        origins=tuple(changes.origins) if is_partial else (),
        progress=before.model_copy(update={"position": changes.position}),
    )


def _past_watermark(
    whole: Selection,
    source: Source[Any],
    before: Progress,
    cdc: Cdc,
    request: Request,
    observer: Observer,
    reread_to: str | None,
) -> Selection:
    wanted, floor = whole.wanted, None if request.full_refresh else cdc.last_sync
    cursor = Cursor(source.describe(wanted.table).schema.field(whole.tracking_column), cdc)
    increment = next_increment(source, wanted, cursor, before, floor, observer.warning, reread_to)
    # A sync that moves on from an earlier one keeps every window current, whatever column they divide.
    by_cursor, is_unbounded = whole.partition_column == cursor.name, floor is None and wanted.limit is None
    return replace(
        whole,
        wanted=replace(wanted, limit=None),
        range=increment.filter,
        progress=increment.progress,
        covers=(increment.since, increment.until) if by_cursor else (increment.since, None) if is_unbounded else None,
        has_more=increment.has_more,
        loaded_before=increment.loaded_before,
    )


def _retyped(old: pa.Schema, new: pa.Schema) -> list[str]:
    """The columns whose earlier values would now be spelled in another way."""
    kinds = {field.name: {family(field.type), family(new.field(field.name).type)} for field in old}
    return [name for name, both in kinds.items() if len(both - {"null"}) > 1]


def appends(plan: Plan) -> bool:
    """Whether a source with no key of its own is appended."""
    target = plan.target.connector
    return target.mode == "append" or not (target.mode or target.upsert)


def starting_progress(
    plan: Plan, source: Source[Any], status: TableStatus, request: Request, observer: Observer, schema: pa.Schema | None
) -> Progress:
    """The stored progress, where it still holds."""
    stored, cdc = stored_progress(plan, status), plan.pipeline.cdc
    before = _valid_progress(plan, source, stored, schema)
    if cdc is None:
        return before
    if stored is None or stored.fingerprint == "":
        reason = None
    elif stored.fingerprint != before.fingerprint:
        reason = "The pipeline or the source's columns have changed"
    elif lost := [name for name in status.lost_columns if name in status.states[plan.pipeline.id].columns]:
        reason = f'{plan.target.place} has lost the column "{lost[0]}"'
    elif soft_deletes.may_have_lost_rows(cdc.soft_delete_column, stored, schema):
        reason = f'An earlier release may have taken rows with 0 in "{cdc.soft_delete_column}" for deleted'
    else:
        reason = None
    if reason and not request.window:
        observer.info(f"{reason}, so all rows are read again.")
    if reason or status.lacks_rows or request.full_refresh:
        before = Progress(fingerprint=before.fingerprint, identity=None if request.full_refresh else before.identity)
    return before.model_copy(update={"soft_delete_rule": soft_deletes.RULE})


def stored_progress(plan: Plan, status: TableStatus) -> Progress | None:
    state = status.states.get(plan.pipeline.id)
    return state.progress if state else None


def _valid_progress(plan: Plan, opened: Source[Any], stored: Progress | None, schema: pa.Schema | None) -> Progress:
    source, target, cdc = plan.source.connector, plan.target.connector, plan.pipeline.cdc
    if cdc is None:
        return Progress()
    if schema is not None and source.fields:
        schema = select_fields(schema, [require_column(schema.names, name, "source.fields") for name in source.fields])
    # Only what was written counts, so that a release with a new key keeps every watermark.
    current = fingerprint(
        [plan.source.adapter.id, plan.source.endpoint.id, plan.source.table],
        plan.source.config.model_dump(exclude_defaults=True, exclude={"tables"}),
        source.model_dump(exclude_defaults=True, include={"credential_id", "fields", "filters"}),
        target.model_dump(exclude_defaults=True, include={"fields", "upsert"}),
        cdc.model_dump(exclude_defaults=True, exclude={"lookback", "include_deletes"}),
        signature_of(plan.steps),
        server_of(opened.connection.credentials),
        schema and [(field.name, type_name(field)) for field in schema],
    )
    if stored and stored.fingerprint == current:
        return stored
    return Progress(fingerprint=current, identity=stored.identity if stored else None)


def wanted_query(plan: Plan, schema: pa.Schema) -> Query:
    query = build_query(plan.source.connector, plan.source.table, schema, plan.pipeline.streaming.chunk_size)
    if (kept := plan.target.connector.fields) and not plan.steps and not plan.target.adapter.capabilities.sends:
        query = replace(query, fields=tuple(require_column(query.fields, name, "target.fields") for name in kept))
    if ORIGIN in schema.names and ORIGIN not in query.fields and plan.pipeline.cdc:
        query = replace(query, fields=(*query.fields, ORIGIN))
    if (cdc := plan.pipeline.cdc) and cdc.soft_delete_column:
        flag = schema.field(require_column(schema.names, cdc.soft_delete_column, "cdc.soft_delete_column"))
        query = replace(query, filter=all_of(query.filter, soft_deletes.not_deleted(flag)))
    return query
