"""Finds the few rows of a batch that make an action fail, so that a bad row costs only itself."""

from collections.abc import Callable, Iterator
from typing import TypeVar

import pyarrow as pa

from openetl_dagster.core.errors import AdapterError, ErrorCode

T = TypeVar("T")
# Takes rows that cannot go on, with the reason. It may raise, to stop the run.
Refuse = Callable[[pa.RecordBatch, AdapterError], None]
_PIECES = 16


def is_about_rows(error: BaseException) -> bool:
    return isinstance(error, AdapterError) and error.code == ErrorCode.VALIDATION_FAILED


def bisect(size: int, attempt: Callable[[int, int], T], start: int = 0) -> Iterator[tuple[int, T | AdapterError]]:
    """Calls `attempt(start, size)`, which must fail whole or not at all, on ever smaller ranges, in order.

    Gives the start of each range with its result, or of each single row with its error.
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


def sift(batch: pa.RecordBatch, attempt: Callable[[pa.RecordBatch], T], refuse: Refuse | None) -> Iterator[T]:
    """The results of `attempt` on the rows that it can take. With no `refuse`, a bad row raises."""
    if refuse is None:
        yield attempt(batch)
        return
    for start, result in bisect(batch.num_rows, lambda start, size: attempt(batch.slice(start, size))):
        if isinstance(result, AdapterError):
            refuse(batch.slice(start, 1), result)
        else:
            yield result
