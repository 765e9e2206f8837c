"""Settings that do not go with `cdc.method: log`, on any database."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from openetl_dagster.config.problems import KeyPath

if TYPE_CHECKING:
    from openetl_dagster.core.plan import Plan


def log_rules(plan: "Plan") -> Iterator[tuple[KeyPath, str]]:
    cdc, source = plan.pipeline.cdc, plan.source.connector
    if cdc is None or not plan.reads_log:
        return
    for key in ("tracking_column", "lookback", "last_sync"):
        if getattr(cdc, key) is not None:
            yield ("cdc", key), "the log needs no cursor. Remove this key, or method: log."
    if source.limit is not None:
        yield ("source", "limit"), "the log shows only whole transactions, which a limit would cut"
    if source.sort:
        yield ("source", "sort"), "changes from the log are merged by key, so they have no order"
    if plan.target.connector.mode == "append":
        yield ("target", "mode"), "append cannot follow updates and deletes. With the log, use upsert or history."


def sql_log_rules(plan: "Plan") -> Iterator[tuple[KeyPath, str]]:
    yield from log_rules(plan)
    if plan.reads_log and plan.source.endpoint.id != "table_query":
        yield ("cdc", "method"), "the log tells about tables, not about queries. Use table, with fields and filters."
