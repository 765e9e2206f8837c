"""Finds write modes and `verify` settings that the target cannot support."""

from collections.abc import Iterator

from openetl_dagster.config.problems import KeyPath
from openetl_dagster.core.plan import Plan
from openetl_dagster.engine.modes import keeps_old_rows, write_mode, write_modes


def mode_findings(plan: Plan) -> Iterator[tuple[KeyPath, str]]:
    target, adapter, mode = plan.target.connector, plan.target.adapter, write_mode(plan, has_key=True)
    if mode not in (modes := write_modes(adapter)):
        action = "keep history" if mode == "history" else mode
        yield ("target", "mode"), f"{adapter.id} cannot {action}. Its modes: {', '.join(modes)}."
    elif keeps_old_rows(plan):
        yield from _old_row_findings(plan)
    if target.shared and mode == "replace":
        yield ("target", "shared"), "a shared table is never emptied. Set mode to append or upsert."
    if target.upsert and target.upsert.update_fields and target.upsert.on_conflict != "update":
        yield ("target", "upsert", "update_fields"), "has no effect unless on_conflict is update"
    if plan.pipeline.verify and not can_be_read_back(plan):
        yield ("verify",), f"what {adapter.id} was given cannot be read back"


def can_be_read_back(plan: Plan) -> bool:
    capabilities = plan.target.adapter.capabilities
    return capabilities.keeps_state and not capabilities.sends and not _lacks_path(plan)


def _lacks_path(plan: Plan) -> bool:
    """Without a path, a file target writes each row as a file, and so has no table."""
    return plan.target.adapter.type == "file" and not getattr(plan.target.config, "path", True)


def _old_row_findings(plan: Plan) -> Iterator[tuple[KeyPath, str]]:
    source, target, capabilities = plan.source.connector, plan.target.connector, plan.target.adapter.capabilities
    if target.mode != "history" and "history" not in write_modes(plan.target.adapter):
        yield ("target", "upsert", "soft_delete"), f"{plan.target.adapter.id} cannot mark rows as deleted"
    if _lacks_path(plan):
        yield ("target", "config"), "with no path, it writes no table in which old rows could be kept"
    if target.mode != "history" and target.shared:
        yield ("target", "upsert", "soft_delete"), "marks rows as deleted, which a shared table never does"
    if not plan.pipeline.cdc and not target.shared and (source.limit is not None or source.pagination.page_offset_key):
        key = "limit" if source.limit is not None else "pagination"
        yield ("source", key), "the rows that are not read would be taken for deleted"
    between_stores = capabilities.schemaless and plan.source.adapter.capabilities.schemaless
    keys = target.upsert.keys if target.upsert else ()
    has_id = "_id" in keys or not (keys or plan.steps or source.fields or target.fields)
    if target.mode == "history" and between_stores and has_id:
        yield (
            ("target", "mode"),
            f"{plan.target.adapter.id} holds one document for each _id, and so cannot hold its versions. "
            "Rename _id with a step.",
        )
