"""Settings that are each valid, and wrong together."""

from collections.abc import Iterator

from openetl_dagster.config.problems import KeyPath
from openetl_dagster.core.modes import write_mode
from openetl_dagster.core.plan import Plan

Finding = tuple[KeyPath, str]


def check_plan(plan: Plan) -> Iterator[Finding]:
    target, mode = plan.target.connector, write_mode(plan)
    if mode not in (modes := plan.target.adapter.capabilities.modes):
        yield ("target", "mode"), f"{plan.target.adapter.id} cannot {mode}. Its modes: {', '.join(modes)}."
    if target.shared and mode == "replace":
        yield ("target", "shared"), "a shared table is never emptied. Set mode to append or upsert."
    if target.upsert and target.upsert.update_fields and target.upsert.on_conflict != "update":
        yield ("target", "upsert", "update_fields"), "has no effect unless on_conflict is update"


def check_claim(plan: Plan, earlier: Plan) -> Iterator[Finding]:
    """Both plans write one table."""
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
