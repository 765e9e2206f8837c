"""Asset checks: that no key is in the target twice, and that it is fresh."""

from collections.abc import Collection
from typing import Any

import dagster as dg

from openetl_dagster.core import upkeep
from openetl_dagster.core.adapter import Connection
from openetl_dagster.core.metrics import Observer
from openetl_dagster.core.modes import write_mode
from openetl_dagster.core.plan import Plan
from openetl_dagster.core.upkeep import Verdict

UNIQUE_KEY, FRESHNESS = "unique_key", "freshness"
SEVERITY = {UNIQUE_KEY: dg.AssetCheckSeverity.ERROR, FRESHNESS: dg.AssetCheckSeverity.WARN}


def watches_freshness(plan: Plan) -> bool:
    return bool(upkeep.freshness_limit(plan) or plan.pipeline.checks.newest_row)


def check_specs(plan: Plan) -> list[dg.AssetCheckSpec]:
    wanted = {}
    if plan.pipeline.checks.unique and write_mode(plan, has_key=True) != "append":
        wanted[UNIQUE_KEY] = "No key is in the target twice. Skipped where the rows have no key."
    if watches_freshness(plan):
        wanted[FRESHNESS] = "The last sync, and the newest row if asked, are recent enough."
    return [dg.AssetCheckSpec(name, asset=dg.AssetKey(plan.key), description=text) for name, text in wanted.items()]


def evaluate(plan: Plan, connection: Connection[Any], names: Collection[str], observer: Observer) -> dict[str, Verdict]:
    if not names:
        return {}
    with upkeep.opened_target(plan, connection, observer) as target:
        state = upkeep.state_of(plan, target)
        verdicts = {
            UNIQUE_KEY: upkeep.check_keys(plan, target, state) if UNIQUE_KEY in names else None,
            FRESHNESS: upkeep.check_freshness(plan, state) if FRESHNESS in names else None,
        }
    return {name: verdict for name, verdict in verdicts.items() if verdict}
