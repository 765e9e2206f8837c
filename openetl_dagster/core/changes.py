"""Holds what a source has fetched on disk, and gives each key's last version."""

from collections.abc import Sequence
from contextlib import closing

import numpy as np
import pyarrow as pa

from openetl_dagster.core.source import Batches
from openetl_dagster.core.spool import Spool
from openetl_dagster.core.text import to_text
from openetl_dagster.core.types import family

# A boolean column that a batch may have: true where the row stands for a delete.
DELETED = "\0deleted"


class ChangeSet:
    """Takes rows and deletes in the order in which they happened. Batches may differ in columns and types."""

    def __init__(self, key: Sequence[str], known: pa.Schema | None = None, *, mixed_as_json: bool = False) -> None:
        """`known` has columns that are there even if no row holds them. With no key, every row is kept."""
        self.key, self._mixed_as_json = tuple(key), mixed_as_json
        # A time or a number. Of a key's rows, one where it is below another's is outdated, whenever it came.
        self.version: str | None = None
        self._start(known or pa.schema([]))

    def close(self) -> None:
        self._spool.close()

    def __len__(self) -> int:
        return self._spool.rows if self._end is None else self._end

    def keep_first(self, rows: int) -> None:
        """Forget what was added after that many rows and deletes. Nothing may be added from now on."""
        self._end: int | None = rows
        self._last: np.ndarray | None = None

    def add(self, batch: pa.RecordBatch) -> None:
        self._spool.add(batch)
        self._last = None

    def delete(self, keys: pa.RecordBatch) -> None:
        self.add(keys.append_column(DELETED, pa.repeat(True, keys.num_rows)))

    def clear(self) -> None:
        """Forget the rows, and keep the columns."""
        schema = self.schema
        self.close()
        self._start(schema)

    @property
    def schema(self) -> pa.Schema:
        return pa.schema(field for field in self._spool.schema if field.name != DELETED)

    def rows(self, fields: Sequence[str], batch_size: int = 65536) -> Batches:
        return self._select(fields, batch_size, deleted=False)

    def deleted(self, fields: Sequence[str], batch_size: int = 65536) -> Batches:
        """Columns that the delete did not carry are NULL."""
        return self._select(fields, batch_size, deleted=True)

    def _start(self, schema: pa.Schema) -> None:
        self._spool, self._end = Spool(mixed_as_json=self._mixed_as_json), None
        self.add(pa.RecordBatch.from_pylist([], schema))

    def _select(self, fields: Sequence[str], batch_size: int, *, deleted: bool) -> Batches:
        marks = [DELETED] if DELETED in self._spool.schema.names else []
        if not len(self) or (deleted and not marks):
            return
        last, start = self._last_versions(), 0
        with closing(self._spool.batches(batch_size, fields=[*fields, *marks])) as batches:
            for batch in batches:
                keep = last[start : start + batch.num_rows]
                start += batch.num_rows
                if marks:
                    keep = keep & (batch[DELETED].fill_null(False).to_numpy(zero_copy_only=False) == deleted)
                if keep.any():
                    yield batch.select(list(fields)) if keep.all() else batch.select(list(fields)).filter(keep)

    def _last_versions(self) -> np.ndarray:
        if self._last is None:
            last = np.ones(self._spool.rows, bool)
            last[len(self) :] = False
            if self.key and set(self.key) <= set(self.schema.names) and len(self) > 1:
                for batch in self._outdated():
                    last[batch[0].to_numpy()] = False
            self._last = last
        return self._last

    def _outdated(self) -> Batches:
        from openetl_dagster.core import embedded

        names = [f"k{index}" for index in range(len(self.key))]
        with embedded.workbench() as database:
            start = 0
            fields = list(dict.fromkeys([*self.key, *filter(None, [self.version])]))
            for batch in self._spool.batches(2**18, fields=fields):
                keys = [
                    one if family(one.type) in ("integer", "binary") else to_text(one)
                    for one in batch.select(self.key).columns
                ]
                places = pa.array(np.arange(start, start + batch.num_rows))
                versions = batch[self.version] if self.version else pa.nulls(batch.num_rows, pa.int8())
                numbered = pa.record_batch([*keys, places, versions], [*names, "place", "version"])
                rows = database.from_arrow(numbered[: max(len(self) - start, 0)])
                rows.insert_into("keys") if start else rows.create("keys")
                start += batch.num_rows
            # A row with no key is a bad row, and must reach the error policy.
            present, key = " AND ".join(f"{name} IS NOT NULL" for name in names), ", ".join(names)
            tops = f"JOIN (SELECT {key}, max(version) AS top FROM keys GROUP BY ALL) USING ({key})"
            current = f"{tops} WHERE version < top IS NOT TRUE" if self.version else ""
            newest = f"SELECT max(place) AS place FROM keys {current} GROUP BY {key}"
            select = f"SELECT place FROM keys ANTI JOIN ({newest}) USING (place) WHERE {present}"
            yield from embedded.stream(database, select, 2**18)
