"""The time columns of tables that keep old rows: every version of each row, or the rows that were deleted."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pyarrow as pa

from openetl_dagster.core.load import STAMP, Load, Merge
from openetl_dagster.core.state import DELETED_AT, VALID_FROM, VALID_TO, TableState
from openetl_dagster.core.target import TableStatus
from openetl_dagster.types.errors import invalid_config

STAMP_COLUMNS = (VALID_FROM, VALID_TO, DELETED_AT)


def without_stamps(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(name for name in names if name not in STAMP_COLUMNS)


def next_stamp(status: TableStatus) -> datetime:
    """Later than every earlier one, whatever the clock says. In milliseconds, which all targets hold as a time."""
    now = datetime.now(UTC)
    earlier = (datetime.fromisoformat(state.stamp) for state in status.states.values() if state.stamp)
    whole = now.replace(microsecond=now.microsecond // 1000 * 1000)
    return max([whole, *(stamp + timedelta(milliseconds=1) for stamp in earlier)])


def stamped_load(load: Load) -> Load:
    """The load as its target gets it, with the time columns at the end."""
    if not (added := _stamps(load)):
        return load
    reject, own = load.reject_rows, load.schema.names
    for name in (name for name in own if name.lower() in added):
        raise invalid_config(
            f'The source has a column "{name}", which this target fills itself. '
            "Rename it with a step, or leave it out with source.fields."
        )
    return replace(
        load,
        schema=pa.schema([*load.schema, *(pa.field(name, STAMP) for name in added)]),
        reject_rows=reject and (lambda rows, error: reject(rows.select(own), error)),
    )


def stamped_rows(load: Load, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        for name, time in _stamps(load).items():
            batch = batch.append_column(name, pa.repeat(pa.scalar(time, STAMP), batch.num_rows))
        yield batch


def stamped_state(load: Load, state: TableState) -> TableState:
    stamp = load.stamp if isinstance(load, Merge) and load.end_column else None
    return state.model_copy(update={"stamp": stamp.isoformat()}) if stamp else state


def _stamps(load: Load) -> dict[str, datetime | None]:
    """The time columns, each with the value that a new row has in it."""
    if not isinstance(load, Merge) or load.end_column is None:
        return {}
    return {VALID_FROM: load.stamp, VALID_TO: None} if load.old_rows == "history" else {DELETED_AT: None}
