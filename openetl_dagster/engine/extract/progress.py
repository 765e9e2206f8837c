"""Chooses the rows of a source that fetches its own changes: an API, a log or a connector's stream."""

from dataclasses import replace
from typing import Any

from openetl_dagster.core.partitions import Partitioning
from openetl_dagster.core.plan import Plan
from openetl_dagster.core.query import Query
from openetl_dagster.core.source import Ask, Source
from openetl_dagster.core.target import TableStatus
from openetl_dagster.engine.extract.selection import Request, Selection, starting_progress, wanted_query
from openetl_dagster.runtime.observer import Observer
from openetl_dagster.types.columns import decode_schema, encode_schema, require_column


def follow_rows(
    plan: Plan, source: Source[Any], status: TableStatus, request: Request, observer: Observer
) -> Selection:
    cdc, table = plan.pipeline.cdc, plan.source.table
    before = starting_progress(plan, source, status, request, observer, None)
    known = decode_schema(before.columns) if before.columns else None
    position = None if request.window else before.position
    window = None if request.fetch_all else request.window
    delta = source.follow(Ask(table, position, known, window, request.full_refresh, request.dry_run))
    schema = source.describe(table).schema
    progress = before.model_copy(update={"columns": encode_schema(schema)}) if cdc else None
    if progress and not request.window:
        progress = progress.model_copy(update={"position": delta.position, "watermark": delta.watermark})
    if not schema.names:
        return Selection(Query(table, ()), delta=delta)
    wanted, layout = wanted_query(plan, schema), Partitioning.of(plan.pipeline, schema)
    selection = Selection(
        replace(wanted, limit=None) if cdc else wanted,
        range=delta.range,
        progress=progress,
        tracking_column=require_column(schema.names, delta.version, "the cursor") if cdc and delta.version else None,
        covers=None if delta.has_more else (delta.since, None),
        has_more=delta.has_more,
        partition_column=layout.column if layout else None,
        delta=delta,
        also=request.also,
        is_quiet=delta.is_empty and position is not None and status.exists,
    )
    if request.window and layout:
        return replace(selection, range=layout.filter(request.window, schema), covers=None)
    return selection
