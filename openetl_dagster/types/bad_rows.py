"""Finds the rows of a batch that make an action fail, so that the other rows can still be loaded."""

from collections.abc import Callable, Iterator
from typing import TypeVar

import pyarrow as pa

from openetl_dagster.types.errors import AdapterError, BadValueError, ErrorCode

T = TypeVar("T")
Attempt = Callable[[pa.RecordBatch], T]
# Takes the rows that are rejected, and the reason. It may raise to stop the run.
RejectRows = Callable[[pa.RecordBatch, AdapterError], None]
_PIECES = 16


class BadBatchError(BadValueError):
    """A bad value somewhere in a batch. Finding its row takes time, so `first_row` does that only on request."""

    def __init__(self, error: BadValueError, batch: pa.RecordBatch, attempt: Attempt[object]) -> None:
        AdapterError.__init__(self, error.message, error.code, context=error.context)
        self.column, self._batch, self._attempt = error.column, batch, attempt

    def first_row(self) -> pa.RecordBatch | None:
        results = bisect(len(self._batch), lambda start, size: self._attempt(self._batch.slice(start, size)))
        failures = (start for start, one in results if isinstance(one, BadValueError) and one.column == self.column)
        return next((self._batch.slice(start, 1) for start in failures), None)


def convert(batch: pa.RecordBatch, attempt: Attempt[T]) -> T:
    """Calls `attempt(batch)`. It must have no side effects, since it may be repeated to find a bad row."""
    try:
        return attempt(batch)
    except BadValueError as error:
        raise BadBatchError(error, batch, attempt) from None


def is_about_rows(error: BaseException) -> bool:
    return isinstance(error, AdapterError) and error.code == ErrorCode.VALIDATION_FAILED


def bisect(size: int, attempt: Callable[[int, int], T], start: int = 0) -> Iterator[tuple[int, T | AdapterError]]:
    """Calls `attempt(start, size)`, and splits each range that fails. An attempt that fails must have no effect.

    Yields in row order: the start of each good range with its result, and the index of each bad row with its error.
    """
    try:
        result: T | AdapterError = attempt(start, size)
    except AdapterError as error:
        if not is_about_rows(error) or size == 0:
            raise
        result = error
    if size == 1 or not isinstance(result, AdapterError):
        yield start, result
        return
    step = -(-size // _PIECES)
    for offset in range(0, size, step):
        yield from bisect(min(step, size - offset), attempt, start + offset)


def convert_or_reject(batch: pa.RecordBatch, attempt: Attempt[T], reject: RejectRows | None) -> Iterator[T]:
    """Yields the results of `attempt` on the good rows. Without `reject`, a bad row raises as in `convert`."""
    if reject is None:
        yield convert(batch, attempt)
        return
    for start, result in bisect(batch.num_rows, lambda start, size: attempt(batch.slice(start, size))):
        if isinstance(result, AdapterError):
            reject(batch.slice(start, 1), result)
        else:
            yield result
