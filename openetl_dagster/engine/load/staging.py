"""Tables that keep old rows: every version of each, or those that were deleted. To a target, both are an upsert."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Any

import pyarrow as pa

from openetl_dagster.core.state import DELETED_AT, VALID_FROM, VALID_TO, TableState
from openetl_dagster.core.target import STAMP, Load, Outcome, Stage, TableStatus, Target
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


def stamped(load: Load) -> Load:
    """The load as its target gets it, with the columns that say when a row began and ended."""
    if load.end_column is None:
        return load
    added, refuse, own = [*([VALID_FROM] if load.history else []), load.end_column], load.refuse, load.schema.names
    for name in (name for name in own if name.lower() in added):
        raise invalid_config(
            f'The source has a column "{name}", which this target fills itself. '
            "Rename it with a step, or leave it out with source.fields."
        )
    return replace(
        load,
        schema=pa.schema([*load.schema, *(pa.field(name, STAMP) for name in added)]),
        refuse=refuse and (lambda rows, error: refuse(rows.select(own), error)),
    )


def begin(target: Target[Any], load: Load) -> Stage:
    """Takes rows in the columns of `load.schema`. Its `publish` records the load's stamp in the state."""
    staging = target.begin(whole := stamped(load))
    if load.end_column is None:
        return staging
    if not staging.keeps_old_rows:
        raise invalid_config("This target can keep neither history nor deleted rows. Use a plain upsert.")
    return _Stamping(staging, whole.schema.names[len(load.schema) :], load.stamp)


class _Stamping(Stage):
    def __init__(self, staging: Stage, columns: Sequence[str], stamp: datetime | None) -> None:
        assert stamp is not None
        self._staging, self._columns, self._stamp = staging, columns, stamp

    def write(self, batches: Iterable[pa.RecordBatch]) -> None:
        self._staging.write(map(self._with_stamps, batches))

    def publish(self, state: TableState) -> Outcome:
        return self._staging.publish(state.model_copy(update={"stamp": self._stamp.isoformat()}))

    def write_departed(self, keys: Iterable[pa.RecordBatch]) -> None:
        self._staging.write_departed(keys)

    def write_survivors(self, keys: Iterable[pa.RecordBatch]) -> None:
        self._staging.write_survivors(keys)

    def staged_parts(self) -> dict[int, int]:
        return self._staging.staged_parts()

    def keep_parts(self, numbers: Collection[int]) -> None:
        self._staging.keep_parts(numbers)

    def start_part(self, number: int) -> None:
        self._staging.start_part(number)

    def save_part(self, checkpoint: str | None) -> None:
        self._staging.save_part(checkpoint)

    def _with_stamps(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        for name in self._columns:
            value = pa.scalar(self._stamp if name == VALID_FROM else None, STAMP)
            batch = batch.append_column(name, pa.repeat(value, batch.num_rows))
        return batch
