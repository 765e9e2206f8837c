"""What a sensor sees in a slot."""

import numpy as np
from pydantic import Field

from openetl_dagster.adapters.databases.postgresql.log.decoding import Pass
from openetl_dagster.adapters.databases.postgresql.log.slot import Slot
from openetl_dagster.core.state import Stored

# After this much log even a quiet table is synced, or it would hold the slot back for ever.
_NUDGE_BYTES = 2**28
_NOTE = "survey"


class LogScan(Stored):
    # The last commit that changed each table. It stays when the slot moves past it.
    latest: dict[int, int] = Field(default_factory=dict)
    # The tables that have looked at it. Those of one tick share one pass over the log.
    probed: list[int] = Field(default_factory=list)


def probe(slot: Slot, tables: list[int]) -> tuple[int, int]:
    """The first is the table, and the others are its partitions."""
    end, survey = slot.end(flush=False), LogScan()
    # A sensor does not know the target, and so takes the slot that this project has notes about.
    names = slot.holding(tables[0])
    for name in [*names, *names[:1]]:
        slot.name = name
        if slot.notes():
            break
    with slot.held():
        if slot.confirmed() is not None:
            if text := slot.notes().get(_NOTE):
                survey = LogScan.parse(text, "The sensor's note about the slot")
            if tables[0] in survey.probed or not survey.probed:
                found = Pass(0, end, lambda ids: np.ones(len(ids), bool)).skim(slot.peek(end, []))
                survey = LogScan(latest=survey.latest | found.latest)
            survey.probed.append(tables[0])
            slot.note({_NOTE: survey.model_dump_json()})
    return max(survey.latest.get(table, 0) for table in tables), end // _NUDGE_BYTES
