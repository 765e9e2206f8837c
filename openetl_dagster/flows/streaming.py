"""Batches into and out of a running query.

Polars' threads call Python, and abort the process if they still do so when it exits. So none is left running.
"""

import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from typing import Any

import polars as pl
from polars.io.plugins import register_io_source

from openetl_dagster.transforms.expressions.formulas import RowError
from openetl_dagster.types.batches import Batches
from openetl_dagster.types.errors import AdapterError


def opaque(frame: pl.LazyFrame, work: Callable[[pl.DataFrame], pl.DataFrame], schema: pl.Schema) -> pl.LazyFrame:
    """Applies `work` batch by batch. Polars may not push any later operation ahead of it."""
    return frame.map_batches(
        work, schema=schema, streamable=True, predicate_pushdown=False, projection_pushdown=False, slice_pushdown=False
    )


def batches_of(frame: pl.LazyFrame, rows: int | None = None) -> Generator[pl.DataFrame, None, None]:
    stopped = threading.Event()

    def gate(batch: pl.DataFrame) -> pl.DataFrame:
        if stopped.is_set():
            raise RowError
        return batch

    batches = opaque(frame, gate, frame.collect_schema()).collect_batches(chunk_size=rows)
    try:
        for batch in batches:  # noqa: UP028 - `yield from` would close it
            yield batch
    finally:
        stopped.set()
        with suppress(Exception):
            for _ in batches:
                pass


class StreamedInput:
    """An input that a Polars query reads batch by batch."""

    def __init__(self, read: Callable[[], Batches], schema: pl.Schema) -> None:
        self._read, self._lock, self._opened = read, threading.Lock(), list[Batches]()
        # Kept here, since Polars would pass on only the error's text.
        self.failure: AdapterError | None = None
        self.frame = opaque(register_io_source(self._frames, schema=schema), lambda rows: rows, schema)

    def _frames(self, *_: Any) -> Iterator[pl.DataFrame]:
        self._opened.append(batches := self._read())
        while True:
            with self._lock:
                try:
                    batch = next(batches, None)
                except AdapterError as error:
                    self.failure = error
                    raise RowError from None
            if batch is None:
                return
            yield pl.DataFrame(batch)

    def close(self) -> None:
        with self._lock:
            for batches in self._opened:
                batches.close()
