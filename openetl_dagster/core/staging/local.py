"""A stage on this machine's disk, for a store that has no place to stage rows in."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing

import pyarrow as pa

from openetl_dagster.core.load import Load
from openetl_dagster.core.target import Stage
from openetl_dagster.runtime.disk.spool import Spool
from openetl_dagster.types.bad_rows import convert_or_reject
from openetl_dagster.types.casting import cast_batch
from openetl_dagster.types.columns import select_fields


class LocalStage(Stage):
    """A subclass reads the rows back in `publish`."""

    def __init__(self, load: Load) -> None:
        self.load = load
        # What is pushed here is closed with the stage.
        self.resources = ExitStack()
        self._rows, self._deleted_keys, self._live_keys = (
            self.resources.enter_context(closing(Spool())) for _ in range(3)
        )

    def accept(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Gives the rows as they are to be staged. Raises BadValueError if the store cannot hold one of them."""
        return cast_batch(batch, self.load.schema)

    def write(self, batches: Iterable[pa.RecordBatch]) -> None:
        self.save(piece for batch in batches for piece in convert_or_reject(batch, self.accept, self.load.reject_rows))

    def save(self, batches: Iterable[pa.RecordBatch]) -> None:
        for batch in batches:
            self._rows.add(batch)

    def delete(self, keys: Iterable[pa.RecordBatch]) -> None:
        for batch in keys:
            self._deleted_keys.add(cast_batch(batch, select_fields(self.load.schema, self.load.key.delete_columns)))

    def keep_only(self, keys: Iterable[pa.RecordBatch]) -> None:
        for batch in keys:
            self._live_keys.add(cast_batch(batch, select_fields(self.load.schema, self.load.key.columns)))

    def rows(self, batch_size: int = 65536) -> Iterator[pa.RecordBatch]:
        return self._rows.batches(batch_size)

    def deleted_keys(self, batch_size: int = 65536) -> Iterator[pa.RecordBatch]:
        return self._deleted_keys.batches(batch_size)

    def live_keys(self, batch_size: int = 65536) -> Iterator[pa.RecordBatch]:
        return self._live_keys.batches(batch_size)

    def close(self) -> None:
        self.resources.close()
