"""A pipeline's partitions as Dagster's, and the windows that a run reads or has covered."""

from datetime import datetime

import dagster as dg

from openetl_dagster.config.pipeline import Pipeline
from openetl_dagster.config.problems import ConfigError
from openetl_dagster.core.partitions import Window
from openetl_dagster.core.plan import Plan

# A run with this tag follows the watermark, whatever partition it names. One without re-reads its partitions.
SYNC_TAG = "openetl/sync"
# Each partition that a sync marks costs Dagster a write of about 10 ms.
MAX_MARKED = 2000
_DEFINITIONS = {
    "hourly": dg.HourlyPartitionsDefinition,
    "daily": dg.DailyPartitionsDefinition,
    "weekly": dg.WeeklyPartitionsDefinition,
    "monthly": dg.MonthlyPartitionsDefinition,
}


def partitions_def(pipeline: Pipeline) -> dg.TimeWindowPartitionsDefinition | None:
    if (partitions := pipeline.partitions) is None:
        return None
    # The offset makes the current window exist.
    definition: dg.TimeWindowPartitionsDefinition = _DEFINITIONS[partitions.every](
        start_date=partitions.start, timezone=partitions.timezone, end_offset=1
    )
    return definition


def job_partitions(plans: list[Plan]) -> dg.TimeWindowPartitionsDefinition | None:
    return next(filter(None, (partitions_def(plan.pipeline) for plan in plans)), None)


def current_key(plans: list[Plan]) -> str | None:
    definition = job_partitions(plans)
    return definition.get_last_partition_key() if definition else None


def window_of(definition: dg.TimeWindowPartitionsDefinition, keys: dg.PartitionKeyRange) -> Window:
    start = definition.time_window_for_partition_key(keys.start).start
    end = definition.time_window_for_partition_key(keys.end).end
    return Window(None if keys.start == definition.get_first_partition_key() else start, end)


def covered_keys(
    definition: dg.TimeWindowPartitionsDefinition, since: datetime | None, until: datetime | None
) -> list[str]:
    """The latest partitions that reach past `since`, and end by `until`."""
    keys: list[str] = []
    window, first = definition.get_last_partition_window(), definition.get_first_partition_window()
    while window and first and len(keys) < MAX_MARKED and (since is None or window.end > since):
        if until is None or window.end <= until:
            keys.append(definition.get_partition_key_for_timestamp(window.start.timestamp()))
        window = None if window.start <= first.start else definition.get_prev_partition_window(window.start)
    return keys[::-1]


def check_keys(plans: list[Plan], first: str, last: str) -> None:
    """Dagster would take a range into the future without a word."""
    definition = job_partitions(plans)
    assert definition is not None
    for key in (first, last):
        if not definition.has_partition_key(key):
            known = f"{definition.get_first_partition_key()} to {definition.get_last_partition_key()}"
            raise ConfigError(f'Pipeline "{plans[0].pipeline.id}" has no partition "{key}". Its keys go from {known}.')
    if definition.time_window_for_partition_key(first).start > definition.time_window_for_partition_key(last).start:
        raise ConfigError(f"--from {first} is after --to {last}.")
