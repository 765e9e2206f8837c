"""Finds pipeline settings that are each valid, but wrong together."""

import re
from collections.abc import Iterator

from openetl_dagster.config.problems import KeyPath
from openetl_dagster.core.plan import Plan
from openetl_dagster.engine.modes import write_mode
from openetl_dagster.project.checks.modes import mode_findings

Finding = tuple[KeyPath, str]


def check_plan(plan: Plan, siblings: list[Plan]) -> Iterator[Finding]:
    source, is_parallel = plan.source.connector, plan.pipeline.streaming.readers > 1
    yield from mode_findings(plan)
    yield from _check_cdc(plan)
    yield from plan.source.adapter.source_rules(plan)
    yield from plan.target.adapter.target_rules(plan)
    if not plan.target.adapter.capabilities.keeps_state:
        if plan.pipeline.cdc:
            yield ("cdc",), f"{plan.target.adapter.id} cannot keep a watermark"
        if plan.pipeline.error_handling.on_error == "quarantine":
            yield ("error_handling", "on_error"), f"{plan.target.adapter.id} cannot keep rejects"
    if source.pagination.page_offset_key and (plan.pipeline.cdc or plan.pipeline.partitions):
        yield ("source", "pagination"), "page_offset_key would leave out rows of every sync or window"
    if is_parallel and not plan.source.adapter.capabilities.parallel:
        yield ("streaming", "readers"), f"{plan.source.adapter.id} cannot divide a table among readers"
    elif is_parallel and (source.sort or source.limit is not None):
        yield ("streaming", "readers"), "rows then come in no order, so sort and limit do not apply"
    yield from _check_partitions(plan, siblings)


def _check_cdc(plan: Plan) -> Iterator[Finding]:
    cdc, source, target = plan.pipeline.cdc, plan.source.connector, plan.target.connector
    own_cursor = plan.strategy == "files"
    if plan.pipeline.checks.newest_row and (not cdc or own_cursor or plan.follows):
        yield ("checks", "newest_row"), "needs cdc with a tracking column in a database"
    if cdc is None:
        return
    if plan.reads_log and not plan.source.adapter.capabilities.log:
        yield ("cdc", "method"), f"{plan.source.adapter.id} has no log to follow"
    if not cdc.tracking_column and not own_cursor and not plan.follows:
        yield ("cdc",), f"{plan.source.adapter.id} has no cursor of its own. Set tracking_column."
    if own_cursor and (source.limit is not None or cdc.last_sync or cdc.lookback is not None):
        yield ("cdc",), "each new or changed file is read whole, so limit, lookback and last_sync do not apply"
    if target.mode == "replace":
        yield ("target", "mode"), "replace would keep only the latest changes. With cdc, use upsert or append."
    if target.upsert and target.upsert.on_conflict == "error":
        yield ("target", "upsert", "on_conflict"), "cdc reads some rows twice, so every sync would fail"
    for key in ("include_deletes", "soft_delete_column"):
        if getattr(cdc, key) and (target.shared or target.mode == "append"):
            yield ("cdc", key), "deletes rows, which a shared or append target never does"
    if cdc.include_deletes and source.limit is not None:
        yield ("source", "limit"), "with include_deletes, the rows beyond the limit would be taken for deleted"
    if source.limit == 0:
        yield ("source", "limit"), "with cdc, a limit of 0 would never move on"


def _check_partitions(plan: Plan, siblings: list[Plan]) -> Iterator[Finding]:
    partitions, cdc, target = plan.pipeline.partitions, plan.pipeline.cdc, plan.target.connector
    if partitions is None:
        return
    if not partitions.column and not (cdc and cdc.tracking_column):
        yield ("partitions",), "set column, to say which date or time puts a row in a window"
    if plan.source.connector.limit is not None:
        yield ("source", "limit"), "a partition is read whole, or the rows beyond the limit would be lost from it"
    if target.shared and not cdc and write_mode(plan, has_key=True) == "append":
        yield (
            ("target", "shared"),
            "a window of a shared table is never emptied, so a rerun would double it. Use upsert.",
        )
    first = next(other.pipeline.partitions for other in siblings if other.pipeline.partitions)
    if first.model_copy(update={"column": partitions.column}) != partitions:
        yield ("partitions",), "the tables of one pipeline share their windows, and may differ only in column"


def check_claim(plan: Plan, earlier: Plan) -> Iterator[Finding]:
    """Call this for two plans that write the same table."""
    if earlier.pipeline.id == plan.pipeline.id:
        yield (
            ("target", "config"),
            f'"{earlier.name}" and "{plan.name}" would both be written to {plan.target.place}. '
            "Put {table} in the target's name, or give one of them another under overrides.",
        )
    elif not (plan.target.connector.shared and earlier.target.connector.shared):
        yield (
            ("target",),
            f'pipeline "{earlier.pipeline.id}" also writes {plan.target.place}. '
            "Give one of them another table, or set target.shared: true in both.",
        )


def check_asset_key(plan: Plan, first: Plan) -> Iterator[Finding]:
    """`first` is the first plan with the same asset key."""
    has_unknown_name = any("{" in re.sub(r"\{(table|pipeline)\}", "", part) for part in plan.pipeline.asset_key)
    if has_unknown_name or "" in plan.asset_key:
        yield ("asset_key",), "expected names, which may hold {table} and {pipeline}"
    elif first is not plan:
        yield ("asset_key",), f"{first.label} has the key {'/'.join(plan.asset_key)} too. Put {{table}} in it."
